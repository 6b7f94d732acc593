package version

import (
	"fmt"
	"regexp"
	"runtime"
	"runtime/debug"
	"strings"
)

// Describe is one line for a person: the version, the commit and the toolchain.
func Describe() string {
	info, ok := debug.ReadBuildInfo()
	if !ok {
		info = &debug.BuildInfo{}
	}
	return fmt.Sprintf("%s, %s, %s %s/%s", Exact(), commit(info), runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

// pseudoVersion ends the version that Go gives a commit with no tag.
var pseudoVersion = regexp.MustCompile(`[-.]\d{14}-([0-9a-f]{12})(\+|$)`)

// commit reads what a build in a checkout records. "go install module@commit" has no
// checkout, and records the commit only as part of the version.
func commit(info *debug.BuildInfo) string {
	settings := map[string]string{}
	for _, s := range info.Settings {
		settings[s.Key] = s.Value
	}
	if revision := settings["vcs.revision"]; revision != "" {
		if settings["vcs.modified"] == "true" {
			return "commit " + revision + " with uncommitted changes"
		}
		return "commit " + revision
	}
	if match := pseudoVersion.FindStringSubmatch(info.Main.Version); match != nil {
		return "commit " + match[1]
	}
	if strings.HasPrefix(info.Main.Version, "v") {
		return "the commit tagged " + info.Main.Version
	}
	return "commit not recorded (go build or go install in a git checkout records it)"
}
