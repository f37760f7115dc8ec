module github.com/kaichao/scalebox

go 1.21
