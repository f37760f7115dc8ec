// go_call KIND COUNT, run as a task, prints the milliseconds that one call of that kind takes.
package main

import (
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/kaichao/scalebox/pkg/semagroup"
	"github.com/kaichao/scalebox/pkg/semaphore"
	"github.com/kaichao/scalebox/pkg/task"
	"github.com/kaichao/scalebox/pkg/variable"
	"github.com/kaichao/scalebox/pkg/vtask"
)

func main() {
	app, _ := strconv.Atoi(os.Getenv("APP_ID"))
	count, _ := strconv.Atoi(os.Args[2])
	call := map[string]func(number int) error{
		"true": func(int) error {
			_, err := exec.Command("/bin/true").Output()
			return err
		},
		"semaphore": func(int) error {
			_, err := semaphore.AddValue("calls", 1, app)
			return err
		},
		"task": func(number int) error {
			_, err := task.Add(strconv.Itoa(number), `{"level":"3"}`, map[string]string{"SINK_MODULE": "sink"})
			return err
		},
		"variable": func(number int) error {
			return variable.Set("last", strconv.Itoa(number), app)
		},
		"group": func(int) error {
			_, _, err := semagroup.Increment("calls", app)
			return err
		},
		"subtask": func(number int) error {
			_, err := vtask.AddSubtask(app, "sink", strconv.Itoa(number), map[string]string{"level": "3"})
			return err
		},
	}[os.Args[1]]
	if err := semaphore.Create("calls", 0, app); err != nil {
		log.Fatal(err)
	}
	started := time.Now()
	for number := 0; number < count; number++ {
		if err := call(number); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(time.Since(started).Seconds() * 1e3 / float64(count))
}
