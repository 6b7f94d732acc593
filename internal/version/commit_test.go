package version

import (
	"runtime/debug"
	"strings"
	"testing"
)

func TestTheCommitIsFoundHoweverItWasBuilt(t *testing.T) {
	checkout := func(modified string) []debug.BuildSetting {
		return []debug.BuildSetting{{Key: "vcs.revision", Value: "0123abcd"}, {Key: "vcs.modified", Value: modified}}
	}
	for _, test := range []struct {
		version  string
		settings []debug.BuildSetting
		want     string
	}{
		{"v1.0.0", checkout("false"), "commit 0123abcd"},
		{"v1.0.0+dirty", checkout("true"), "commit 0123abcd with uncommitted changes"},
		{"v0.0.0-20260102030405-a92da75b4773", nil, "commit a92da75b4773"},
		{"v1.2.4-0.20260102030405-a92da75b4773", nil, "commit a92da75b4773"},
		{"v1.2.3", nil, "the commit tagged v1.2.3"},
		{"(devel)", nil, "commit not recorded"},
	} {
		got, _, _ := strings.Cut(commit(&debug.BuildInfo{Main: debug.Module{Version: test.version}, Settings: test.settings}), " (")
		if got != test.want {
			t.Errorf("%s: got %q, want %q", test.version, got, test.want)
		}
	}
}
