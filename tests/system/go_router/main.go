// A router that starts a vtask for each cube, spreads its parts over the hosts, and joins them.
// Its first attempt at every task fails after all its calls, so that each call is repeated.
package main

import (
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/kaichao/scalebox/pkg/common"
	"github.com/kaichao/scalebox/pkg/global"
	"github.com/kaichao/scalebox/pkg/postgres"
	"github.com/kaichao/scalebox/pkg/semagroup"
	"github.com/kaichao/scalebox/pkg/semaphore"
	"github.com/kaichao/scalebox/pkg/task"
	"github.com/kaichao/scalebox/pkg/variable"
	"github.com/kaichao/scalebox/pkg/vtask"
)

const partsPerHost = 2

var app = must(strconv.Atoi(os.Getenv("APP_ID")))

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func to(module string) map[string]string {
	return map[string]string{"SINK_MODULE": module}
}

func hosts() []string {
	const query = "SELECT id, hostname, ip_addr, group_id FROM t_host WHERE cluster = $1 AND hostname ~ $2"
	rows := must(postgres.GetDB().Query(query, os.Getenv("CLUSTER"), os.Getenv("NODES")))
	var names []string
	for rows.Next() {
		var id int
		var name, address, group string
		check(rows.Scan(&id, &name, &address, &group))
		names = append(names, name)
	}
	check(rows.Err())
	return names
}

func start(cubes []string) {
	var lines []string
	for _, host := range hosts() {
		lines = append(lines, fmt.Sprintf(`"parts:%s":0`, host))
	}
	check(semaphore.CreateSemaphores(lines, app, 100))
	check(semaphore.Create("cubes", len(cubes), app))
	file := os.Getenv("WORK_DIR") + "/counters"
	check(common.AppendToFile(file, `"parts":0`))
	check(semaphore.CreateFileSemaphores(file, app, 100))
	check(variable.Set("note", "-two\nlines\n", app))
	check(global.Set("version", ""))
	fmt.Println(must(task.AddTasks(cubes, "", to("queue"))))
}

func fromQueue(cube string) {
	group, mode, err := vtask.BindResource(app, "head")
	check(err)
	headers := map[string]string{"_vtask_cube_name": cube, "_vtask_size_sema": "group_vtask_size:head:" + group}
	fmt.Println(group, mode, must(vtask.AddSubtask(app, "head", cube, headers)) > 0)
}

func fromHead(cube string, vt int64) {
	var lines []string
	for _, host := range hosts() {
		for part := 0; part < partsPerHost; part++ {
			headers := must(common.SetJSONAttribute("", "to_host", host))
			lines = append(lines, fmt.Sprintf("-%s/%s/%d,%s", cube, host, part, headers))
		}
	}
	check(vtask.CreateSemaphore("left", len(lines), vt, app))
	env := map[string]string{"SINK_MODULE": "part", "DIRECT_WRITE_IN_AGENT": "yes"}
	fmt.Println(must(task.AddTasksWithMapHeaders(lines, nil, env)))
}

func fromPart(cube, host string, vt int64) {
	must(vtask.AddSemaphoreMapValues(map[string]int{"parts": 1, "parts:" + host + ".local": 1}, 0, app))
	if must(vtask.AddSemaphoreValue("left", -1, vt, app)) == 0 {
		must(task.AddWithMapHeaders("-"+cube, map[string]string{"joined": "yes"}, to("tail")))
	}
}

func fromTail() {
	if must(semaphore.AddValue("cubes", -1, app)) > 0 {
		return
	}
	var report []string
	for _, member := range []func(string, int) (string, int, error){
		semagroup.Increment, semagroup.GetMax, semagroup.GetMin, semagroup.Decrement,
	} {
		name, value, err := member("parts:", app)
		report = append(report, fmt.Sprint(must(name, err), "=", value))
	}
	_, missing := variable.GetValue("absent", app)
	_, refused := postgres.GetDB().Query("SELECT id FROM t_task")
	report = append(report, fmt.Sprintf("%d %q %q %t %t", must(semaphore.GetValue("parts", app)),
		must(variable.GetValue("note", app)), must(global.Get("version")),
		errors.Is(missing, sql.ErrNoRows), strings.Contains(refused.Error(), "left out")))
	must(task.Add(strings.Join(report, " "), "{}", to("report")))
}

func main() {
	var headers map[string]string
	check(json.Unmarshal([]byte(os.Args[2]), &headers))
	vt, _ := strconv.ParseInt(headers["_vtask_id"], 10, 64)
	common.AddTimeStamp("routing")
	switch cube := headers["_vtask_cube_name"]; headers["from_module"] {
	case "":
		start(strings.Fields(os.Args[1]))
	case "queue":
		fromQueue(os.Args[1])
	case "head":
		fromHead(cube, vt)
	case "part":
		fromPart(cube, headers["from_host"], vt)
	case "tail":
		fromTail()
	}
	if os.Getenv("TASK_ATTEMPT") == "1" {
		os.Exit(7)
	}
}
