// Package global reads and sets the named texts that all apps share.
package global

import "github.com/kaichao/scalebox/internal/command"

// Get gives a global's text.
func Get(name string) (string, error) {
	return command.Call{Words: []string{"global", "get"}, Operands: []string{name}}.Text()
}

// Set gives a global its text.
func Set(name, value string) error {
	return command.Call{Words: []string{"global", "set"}, Operands: []string{name, value}}.Run()
}
