// Package vtask starts vtasks, adds their members, and changes their counters.
//
// A vt of 0 or less means the app's own counters.
package vtask

import (
	"encoding/json"
	"strconv"

	"github.com/kaichao/scalebox/internal/command"
)

// CreateSemaphore makes one counter. If it exists, the variable CONFLICT_ACTION decides.
func CreateSemaphore(name string, value int, vt int64, app int) error {
	operands := []string{name, strconv.Itoa(value)}
	return command.Call{Words: []string{"semaphore", "create"}, App: app, Vtask: vt, Operands: operands}.Run()
}

// CreateSemaphores makes a counter for each line, "name":n, or none of them. The batch size is needless.
func CreateSemaphores(lines []string, vt int64, app, batch int) error {
	if len(lines) == 0 {
		return nil
	}
	words := []string{"semaphore", "create", "--sema-file=/dev/stdin"}
	return command.Call{Words: words, App: app, Vtask: vt, Lines: lines}.Run()
}

// AddSemaphoreValue adds delta, which may be negative, and gives the new value.
func AddSemaphoreValue(name string, delta int, vt int64, app int) (int, error) {
	words, operands := []string{"semaphore", "increment-n"}, []string{name, strconv.Itoa(delta)}
	return command.Decode[int](command.Call{Words: words, App: app, Vtask: vt, Operands: operands})
}

// AddSemaphoreMapValues adds each delta to its counter, or none of them, and gives the new values.
func AddSemaphoreMapValues(deltas map[string]int, vt int64, app int) (map[string]int, error) {
	if len(deltas) == 0 {
		return map[string]int{}, nil
	}
	text, err := json.Marshal(deltas)
	if err != nil {
		return nil, err
	}
	words := []string{"semaphore", "increment-n", "--sema-file=/dev/stdin"}
	return command.Decode[map[string]int](command.Call{Words: words, App: app, Vtask: vt, Lines: []string{string(text)}})
}

// BindResource takes a permit of the head module for the head task that the caller will add.
// It gives the permit's host or group number, and the head's task_dist_mode.
func BindResource(app int, module string) (resource, mode string, err error) {
	words := []string{"vtask", "bind", "--json", "--module=" + module}
	bound, err := command.Decode[struct{ Resource, Mode string }](command.Call{Words: words, App: app})
	return bound.Resource, bound.Mode, err
}

// AddSubtask adds a task to the caller's vtask at once, and gives its id.
func AddSubtask(app int, module, body string, headers map[string]string) (int64, error) {
	words := []string{"vtask", "add-subtask", "--direct", "--sink-module=" + module, "--headers", command.Headers(headers)}
	added, err := command.Decode[command.Added](command.Call{Words: words, App: app, Operands: []string{body}})
	return added.TaskID, err
}
