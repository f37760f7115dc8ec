// Package semaphore reads and changes an app's counters.
package semaphore

import (
	"github.com/kaichao/scalebox/internal/command"
	"github.com/kaichao/scalebox/pkg/vtask"
)

// Create makes one counter. If it exists, the variable CONFLICT_ACTION decides.
func Create(name string, value, app int) error {
	return vtask.CreateSemaphore(name, value, 0, app)
}

// CreateSemaphores makes a counter for each line, "name":n, or none of them. The batch size is needless.
func CreateSemaphores(lines []string, app, batch int) error {
	return vtask.CreateSemaphores(lines, 0, app, batch)
}

// CreateFileSemaphores is CreateSemaphores with the lines of a file.
func CreateFileSemaphores(file string, app, batch int) error {
	return command.Call{Words: []string{"semaphore", "create", "--sema-file=" + file}, App: app}.Run()
}

// GetValue gives a counter's value.
func GetValue(name string, app int) (int, error) {
	return command.Decode[int](command.Call{Words: []string{"semaphore", "get"}, App: app, Operands: []string{name}})
}

// AddValue adds delta, which may be negative, and gives the new value.
func AddValue(name string, delta, app int) (int, error) {
	return vtask.AddSemaphoreValue(name, delta, 0, app)
}
