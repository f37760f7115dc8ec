package postgres

import (
	"regexp"
	"testing"
)

func TestAPatternMatchesAHostAndNotItsCluster(t *testing.T) {
	for pattern, want := range map[string]bool{"^n[01]$": true, `^n1\.lab$`: true, "n": true, "a": false, "n2": false} {
		if (host{Name: "n1", Cluster: "lab"}).matches(regexp.MustCompile(pattern)) != want {
			t.Errorf("%s: want %t", pattern, want)
		}
	}
}
