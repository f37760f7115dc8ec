// Package task adds tasks.
//
// Inside a task an add is deferred until that task succeeds, and returns 0, unless DIRECT_WRITE_IN_AGENT is yes.
// The map env is laid over the environment, to set variables such as SINK_MODULE and CONFLICT_ACTION for one call.
package task

import "github.com/kaichao/scalebox/internal/command"

func add(headersJSON string, call command.Call) (command.Added, error) {
	call.Words = []string{"task", "add", "--headers", headersJSON}
	return command.Decode[command.Added](call)
}

// Add adds one task and gives its id.
func Add(body, headersJSON string, env map[string]string) (int64, error) {
	added, err := add(headersJSON, command.Call{Operands: []string{body}, Env: env})
	return added.TaskID, err
}

// AddTasks adds a task for each line, [module,]body[,{headers}], and gives how many were new.
func AddTasks(lines []string, headersJSON string, env map[string]string) (int, error) {
	if len(lines) == 0 {
		return 0, nil
	}
	added, err := add(headersJSON, command.Call{Lines: lines, Env: env})
	return added.NumTasks, err
}

// AddWithMapHeaders is Add with the headers as a map.
func AddWithMapHeaders(body string, headers, env map[string]string) (int64, error) {
	return Add(body, command.Headers(headers), env)
}

// AddTasksWithMapHeaders is AddTasks with the headers as a map.
func AddTasksWithMapHeaders(lines []string, headers, env map[string]string) (int, error) {
	return AddTasks(lines, command.Headers(headers), env)
}
