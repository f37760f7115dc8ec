// Package command runs the scalebox program and reads its answer.
package command

import (
	"bytes"
	"database/sql"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
)

const exitNotFound = 2

var program = sync.OnceValues(func() (string, error) { return exec.LookPath("scalebox") })

// Call is one run of scalebox.
type Call struct {
	// Words are the command and its options.
	Words []string
	// App and Vtask are left to the calling task if they are 0 or less.
	App   int
	Vtask int64
	// Operands are never read as options.
	Operands []string
	// Lines go to standard input.
	Lines []string
	// Env is laid over the environment.
	Env map[string]string
}

func (call Call) arguments() []string {
	words := append([]string{}, call.Words...)
	if call.App > 0 {
		words = append(words, "--app-id", strconv.Itoa(call.App))
	}
	if call.Vtask > 0 {
		words = append(words, "--vtask-id", strconv.FormatInt(call.Vtask, 10))
	}
	return append(append(words, "--"), call.Operands...)
}

// Text gives the standard output without its last line break.
// The error for a missing name wraps sql.ErrNoRows.
func (call Call) Text() (string, error) {
	path, err := program()
	if err != nil {
		return "", err
	}
	var stdout, stderr bytes.Buffer
	process := exec.Command(path, call.arguments()...)
	process.Stdout, process.Stderr = &stdout, &stderr
	if len(call.Lines) > 0 {
		process.Stdin = strings.NewReader(strings.Join(call.Lines, "\n") + "\n")
	}
	process.Env = os.Environ()
	for name, value := range call.Env {
		process.Env = append(process.Env, name+"="+value)
	}
	if err := process.Run(); err != nil {
		if process.ProcessState.ExitCode() == exitNotFound {
			err = sql.ErrNoRows
		}
		return "", fmt.Errorf("scalebox %s %s: %s: %w", call.Words[0], call.Words[1], bytes.TrimSpace(stderr.Bytes()), err)
	}
	// Its notes belong in the task's log.
	_, _ = stderr.WriteTo(os.Stderr)
	return strings.TrimSuffix(stdout.String(), "\n"), nil
}

// Run is for a command that prints nothing.
func (call Call) Run() error {
	_, err := call.Text()
	return err
}

// Decode reads an answer in JSON. No answer is the zero value.
func Decode[T any](call Call) (T, error) {
	var answer T
	text, err := call.Text()
	if err != nil || text == "" {
		return answer, err
	}
	if err := json.Unmarshal([]byte(text), &answer); err != nil {
		return answer, fmt.Errorf("scalebox %s %s printed %.200q: %w", call.Words[0], call.Words[1], text, err)
	}
	return answer, nil
}

// Added is the answer to an add. A deferred one has neither field.
type Added struct {
	TaskID   int64 `json:"task_id"`
	NumTasks int   `json:"num_tasks"`
}

// Headers gives the JSON that --headers takes.
func Headers(headers map[string]string) string {
	if len(headers) == 0 {
		return "{}"
	}
	// A map of strings always has a JSON form.
	text, _ := json.Marshal(headers)
	return string(text)
}
