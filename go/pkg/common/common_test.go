package common

import "testing"

func TestSetJSONAttributeKeepsTheOtherMembersAsWritten(t *testing.T) {
	for object, want := range map[string]string{
		"":                     `{"k":"<\"数\">"}`,
		`{"k":"old","n":1.10}`: `{"k":"<\"数\">","n":1.10}`,
	} {
		if got, err := SetJSONAttribute(object, "k", `<"数">`); got != want || err != nil {
			t.Errorf("%q gives %q, %v", object, got, err)
		}
	}
	if _, err := SetJSONAttribute("[1]", "k", "v"); err == nil {
		t.Error("a list is taken for an object")
	}
}
