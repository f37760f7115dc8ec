// Package postgres stands in for the original Scalebox's database. It knows only the query for a cluster's hosts.
package postgres

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"sort"
	"strings"
	"sync"

	"github.com/kaichao/scalebox/internal/command"
)

var (
	errLeftOut = errors.New("the SQL tables of the original Scalebox are left out: " +
		"the only query is one that names t_host, with a cluster and a regex as its arguments")
	hostTable = regexp.MustCompile(`(?i)\bt_host\b`)
	database  = sync.OnceValue(func() *sql.DB { return sql.OpenDB(connection{}) })
)

// GetDB gives a database with one query. Any text that names t_host, with a cluster and a regex as its arguments,
// yields the id, SHORT.CLUSTER, the address and an empty text for each matching host that is up, by name.
func GetDB() *sql.DB {
	return database()
}

// connection is its own driver and connector, since it holds nothing.
type connection struct{}

func (c connection) Open(string) (driver.Conn, error)             { return c, nil }
func (c connection) Connect(context.Context) (driver.Conn, error) { return c, nil }
func (c connection) Driver() driver.Driver                        { return c }
func (connection) Begin() (driver.Tx, error)                      { return nil, errLeftOut }
func (connection) Close() error                                   { return nil }

func (connection) Prepare(query string) (driver.Stmt, error) {
	if !hostTable.MatchString(query) {
		return nil, errLeftOut
	}
	return hostQuery{}, nil
}

type hostQuery struct{}

func (hostQuery) NumInput() int                              { return -1 }
func (hostQuery) Exec([]driver.Value) (driver.Result, error) { return nil, errLeftOut }
func (hostQuery) Close() error                               { return nil }

func (hostQuery) Query(arguments []driver.Value) (driver.Rows, error) {
	if len(arguments) != 2 {
		return nil, errLeftOut
	}
	cluster, isCluster := arguments[0].(string)
	text, isPattern := arguments[1].(string)
	if !isCluster || !isPattern {
		return nil, errLeftOut
	}
	pattern, err := regexp.Compile(text)
	if err != nil {
		return nil, err
	}
	list, err := command.Call{Words: []string{"host", "list", "--json", "--cluster=" + cluster}}.Text()
	if err != nil {
		return nil, err
	}
	var found hostRows
	for decoder := json.NewDecoder(strings.NewReader(list)); decoder.More(); {
		var next host
		if err := decoder.Decode(&next); err != nil {
			return nil, err
		}
		if strings.EqualFold(next.Status, "up") && next.matches(pattern) {
			found = append(found, next)
		}
	}
	sort.Slice(found, func(a, b int) bool { return found[a].Name < found[b].Name })
	return &found, nil
}

type host struct {
	ID                             int64
	Name, Cluster, Address, Status string
}

func (h host) fullName() string {
	return h.Name + "." + h.Cluster
}

// A match may go on into the cluster's name, but one that lies wholly there would select every host.
func (h host) matches(pattern *regexp.Regexp) bool {
	match := pattern.FindStringIndex(h.fullName())
	return pattern.MatchString(h.Name) || match != nil && match[0] <= len(h.Name)
}

type hostRows []host

func (*hostRows) Columns() []string { return []string{"id", "hostname", "ip_addr", "group_id"} }
func (*hostRows) Close() error      { return nil }

func (rows *hostRows) Next(values []driver.Value) error {
	if len(*rows) == 0 {
		return io.EOF
	}
	next := (*rows)[0]
	*rows = (*rows)[1:]
	copy(values, []driver.Value{next.ID, next.fullName(), next.Address, ""})
	return nil
}
