// Package semagroup finds the smallest or largest of the counters whose names start with a regex.
// Each function gives that counter's name and value.
package semagroup

import (
	"encoding/json"
	"fmt"

	"github.com/kaichao/scalebox/internal/command"
)

func member(verb, pattern string, app int) (string, int, error) {
	text, err := command.Call{Words: []string{"semagroup", verb}, App: app, Operands: []string{pattern}}.Text()
	if err != nil {
		return "", 0, err
	}
	var members map[string]int
	if json.Unmarshal([]byte("{"+text+"}"), &members) == nil {
		for name, value := range members {
			return name, value, nil
		}
	}
	return "", 0, fmt.Errorf("scalebox semagroup %s printed %.200q", verb, text)
}

// GetMax finds the largest.
func GetMax(pattern string, app int) (string, int, error) {
	return member("max", pattern, app)
}

// GetMin finds the smallest.
func GetMin(pattern string, app int) (string, int, error) {
	return member("min", pattern, app)
}

// Increment adds 1 to the smallest.
func Increment(pattern string, app int) (string, int, error) {
	return member("increment", pattern, app)
}

// Decrement subtracts 1 from the largest.
func Decrement(pattern string, app int) (string, int, error) {
	return member("decrement", pattern, app)
}
