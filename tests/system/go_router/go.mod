module router

go 1.21

require github.com/kaichao/scalebox v0.0.0

replace github.com/kaichao/scalebox => ../../../go
