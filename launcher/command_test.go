package main

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/drover-ml/drover/internal/exit"
)

func typed(set commandSet, args ...string) (code int, stdout, stderr string) {
	var out, errs bytes.Buffer
	code = set.execute(args, &out, &errs)
	return code, out.String(), errs.String()
}

// echoes is a launcher whose commands only say what they were given.
func echoes(heard *string) commandSet {
	set := commandSet{}
	for _, name := range []string{"", "report", "bench optim", "bench collective", "version", "inner"} {
		set[name] = command{name: name, hidden: name == "inner", run: func(_ context.Context, flags *flag.FlagSet, args []string) error {
			np, share := flags.Int("np", 0, ""), flags.Bool("share-gpus", false, "")
			flags.Duration("hang-timeout", 0, "")
			words, program, err := parseWithProgram(flags, args)
			*heard = fmt.Sprintf("%q %d %t %q %q", name, *np, *share, words, program)
			return err
		}}
	}
	return set
}

func TestArgumentsAreTakenAsPeopleTypeThem(t *testing.T) {
	for line, want := range map[string]string{
		"-np 2 a.yaml k=v":                 `"" 2 false ["a.yaml" "k=v"] []`,
		"--np=2 --share-gpus a.yaml":       `"" 2 true ["a.yaml"] []`,
		"a.yaml lr=-1 -np 2 k=v":           `"" 2 false ["a.yaml" "lr=-1" "k=v"] []`,
		"-share-gpus=false ./report":       `"" 0 false ["./report"] []`,
		"-np 2 -- python -np 3 -h -- x":    `"" 2 false [] ["python" "-np" "3" "-h" "--" "x"]`,
		"report - -np -1":                  `"report" -1 false ["-"] []`,
		"bench collective -np 4":           `"bench collective" 4 false [] []`,
		"--version":                        `"version" 0 false [] []`,
		"inner -share-gpus true -np 1 -- ": `"inner" 1 true ["true"] []`,
	} {
		var heard string
		if code, _, stderr := typed(echoes(&heard), strings.Fields(line)...); code != 0 || heard != want {
			t.Errorf("%s: status %d, heard %s, want %s; %s", line, code, heard, want, stderr)
		}
	}
}

func TestASlipGetsItsCorrection(t *testing.T) {
	t.Chdir(t.TempDir())
	if err := os.WriteFile("small.yaml", nil, 0o666); err != nil {
		t.Fatal(err)
	}
	for line, want := range map[string]string{
		"":                        "Usage:",
		"reprot out":              `did you mean "launcher report"?`,
		"Version":                 `did you mean "launcher version"?`,
		"innr":                    `see "launcher -help"`,
		"small":                   "did you mean small.yaml?",
		"train a.yaml":            "needs no command word",
		"bench":                   "followed by collective or optim",
		"bench collectives":       `did you mean "launcher bench collective"?`,
		"-share-gpu a.yaml":       "did you mean -share-gpus?",
		"--hang_timeout 3s":       "did you mean -hang-timeout?",
		"--nproc_per_node=8":      "did you mean -np?",
		"a.yaml --optimizer.lr=1": "without a dash: optimizer.lr=VALUE",
		"a.yaml --steps 10":       "without a dash: steps=VALUE",
		"a.yaml --batch-size=8":   "without a dash: data.batch=VALUE",
		"report -steps 1":         `see "launcher report -help"`,
		"report -zzz":             `see "launcher report -help"`,
		"a.yaml -np":              "-np needs a value",
		"-np -- prog":             "-np needs a value",
		"-np two":                 `-np "two": want a whole number`,
		"-hang-timeout 30":        "such as 30s",
		"a.yaml –np 2":            "typographic dash",
		"—np 2 a.yaml":            "typographic dash",
	} {
		code, stdout, stderr := typed(echoes(new(string)), strings.Fields(line)...)
		if code != exit.BadUsage || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%q: status %d, stdout %q, stderr %q", line, code, stdout, stderr)
		}
	}
}

func TestAnErrorSetsTheStatus(t *testing.T) {
	for _, test := range []struct {
		run    func(context.Context) error
		code   int
		stderr string
	}{
		{func(context.Context) error { return os.ErrClosed }, 1, "launcher: file already closed\n"},
		{func(context.Context) error { return exit.WithCode(3, errReported) }, 3, ""},
		{func(ctx context.Context) error {
			_ = syscall.Kill(os.Getpid(), syscall.SIGTERM)
			<-ctx.Done()
			return ctx.Err()
		}, 143, "launcher: stopped by SIGTERM\n"},
	} {
		set := commandSet{"x": {name: "x", run: func(ctx context.Context, _ *flag.FlagSet, _ []string) error { return test.run(ctx) }}}
		if code, _, stderr := typed(set, "x"); code != test.code || stderr != test.stderr {
			t.Errorf("status %d and %q, want %d and %q", code, stderr, test.code, test.stderr)
		}
	}
}

// An example is tried with -help at the end of its flags, which checks them and runs nothing.
func TestEveryCommandHasHelpWithExamplesThatParse(t *testing.T) {
	manual, err := os.ReadFile("../docs/commands.md")
	if err != nil {
		t.Fatal(err)
	}
	shellWord := regexp.MustCompile(`(?:"[^"]*"|'[^']*'|\S)+`)
	for _, name := range append(commands.listed(), "") {
		title, words := commands[name].title(), strings.Fields(name)
		code, help, _ := typed(commands, append(slices.Clone(words), "--help")...)
		if _, same, _ := typed(commands, append([]string{"help"}, words...)...); code != 0 || same != help || !strings.Contains(help, "Usage:\n  "+title) {
			t.Errorf("%s -help: status %d\n%s", title, code, help)
		}
		if !bytes.Contains(manual, []byte("`"+title)) {
			t.Errorf("docs/commands.md does not list %s", title)
		}
		tried := 0
		for example := range strings.Lines(commands[name].examples) {
			example, _, _ = strings.Cut(example, "#")
			args := shellWord.FindAllString(example, -1)
			at := slices.Index(args, "launcher")
			if at < 0 {
				continue
			}
			args = args[at+1:]
			if end := slices.Index(args, "--"); end >= 0 {
				args = args[:end]
			}
			if code, _, stderr := typed(commands, append(args, "-help")...); code != 0 {
				t.Errorf("%s: %s", example, stderr)
			}
			tried++
		}
		if tried == 0 {
			t.Errorf("%s has no example", title)
		}
	}
}
