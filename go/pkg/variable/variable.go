// Package variable reads and sets an app's named texts.
package variable

import "github.com/kaichao/scalebox/internal/command"

// GetValue gives a variable's text.
func GetValue(name string, app int) (string, error) {
	return command.Call{Words: []string{"variable", "get"}, App: app, Operands: []string{name}}.Text()
}

// Set gives a variable its text.
func Set(name, value string, app int) error {
	return command.Call{Words: []string{"variable", "set"}, App: app, Operands: []string{name, value}}.Run()
}
