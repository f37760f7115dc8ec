// Package common writes a task's files and edits its headers.
package common

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// AddTimeStamp puts the present time and a label on the task's record. Outside a task it does nothing.
func AddTimeStamp(label string) {
	dir := os.Getenv("WORK_DIR")
	if dir == "" {
		return
	}
	line := time.Now().Format(time.RFC3339Nano) + "," + label
	if err := AppendToFile(filepath.Join(dir, "timestamps.txt"), line); err != nil {
		fmt.Fprintln(os.Stderr, err)
	}
}

// AppendToFile adds one line to a file, which it makes if it is missing.
func AppendToFile(file, line string) error {
	opened, err := os.OpenFile(file, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o666)
	if err != nil {
		return err
	}
	_, err = opened.WriteString(line + "\n")
	return errors.Join(err, opened.Close())
}

// SetJSONAttribute gives the JSON object with one member set to a text. An empty object may be written as no text.
func SetJSONAttribute(object, name, value string) (string, error) {
	var members map[string]json.RawMessage
	if strings.TrimSpace(object) != "" {
		if err := json.Unmarshal([]byte(object), &members); err != nil {
			return "", err
		}
	}
	changed := map[string]any{}
	for other, text := range members {
		changed[other] = text
	}
	changed[name] = value
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(changed)
	return strings.TrimSuffix(text.String(), "\n"), err
}
