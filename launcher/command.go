package main

import (
	"context"
	"flag"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/agnivade/levenshtein"

	"github.com/drover-ml/drover/internal/exit"
)

// A command is one thing that the launcher does. Each has a file of its own, which
// registers it from init.
type command struct {
	// name is one word or two, such as "bench optim". Training has the name "".
	name string
	// usage is what follows "launcher NAME", a line for each form.
	usage string
	// summary is one line for the list of commands. Lines after it appear only in
	// the command's own help.
	summary string
	// examples holds whole command lines, and comments that start with "#".
	examples string
	// run defines its flags and then, before it does anything else, calls parse and
	// returns any error from it. That is also how help is asked for.
	run func(ctx context.Context, flags *flag.FlagSet, args []string) error
	// handlesSignals leaves SIGINT and SIGTERM to run. Otherwise they end its context.
	handlesSignals bool
	// hidden is for commands that the launcher runs in its own child processes.
	hidden bool
}

func (c command) title() string { return strings.TrimSpace("launcher " + c.name) }

type commandSet map[string]command

var commands = commandSet{}

func register(c command) {
	if _, taken := commands[c.name]; taken {
		panic("two commands are named " + c.title())
	}
	commands[c.name] = c
}

// listed returns the names that users may type, in order.
func (set commandSet) listed() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(set)), func(name string) bool {
		return name == "" || set[name].hidden
	})
}

// find returns the command that args start with, and the arguments left for it.
func (set commandSet) find(args []string) (command, []string, error) {
	switch args[0] {
	case "help":
		return set.find(append(slices.Clone(args[1:]), "-help"))
	case "-version", "--version":
		return set.find(append([]string{"version"}, args[1:]...))
	}
	for words := min(2, len(args)); words > 0; words-- {
		if cmd, ok := set[strings.Join(args[:words], " ")]; ok && cmd.name != "" {
			return cmd, args[words:], nil
		}
	}
	if family := set.family(args[0]); len(family) > 0 {
		return set.chooser(args[0], family), args[1:], nil
	}
	if !couldStartTraining(args[0]) {
		return command{}, nil, set.unknown(args[0])
	}
	return set[""], args, nil
}

// couldStartTraining reports whether word is a flag or could be a config's path.
func couldStartTraining(word string) bool {
	if strings.HasPrefix(word, "-") || strings.ContainsAny(word, "./=–—") {
		return true
	}
	info, err := os.Stat(word)
	return err == nil && !info.IsDir()
}

// family returns the second words of the commands that start with first.
func (set commandSet) family(first string) []string {
	var seconds []string
	for _, name := range set.listed() {
		if second, ok := strings.CutPrefix(name, first+" "); ok {
			seconds = append(seconds, second)
		}
	}
	return seconds
}

// chooser stands in for a family of commands, such as "bench", when the second
// word is missing or wrong.
func (set commandSet) chooser(first string, seconds []string) command {
	cmd := command{name: first, usage: strings.Join(seconds, "|") + " [flags]", summary: "one of these, each with its own -help\n"}
	for _, second := range seconds {
		member := set[first+" "+second]
		cmd.summary += "  " + second + ": " + firstLine(member.summary) + "\n"
		cmd.examples += strings.TrimSpace(member.examples) + "\n"
	}
	cmd.run = func(_ context.Context, _ *flag.FlagSet, args []string) error {
		if slices.ContainsFunc(args, isHelp) {
			return flag.ErrHelp
		}
		if len(args) > 0 {
			if near, ok := nearest(args[0], seconds); ok {
				return exit.Usagef("%q is not a command; did you mean \"launcher %s %s\"?", first+" "+args[0], first, near)
			}
		}
		return exit.Usagef("%q must be followed by %s", first, strings.Join(seconds, " or "))
	}
	return cmd
}

func (set commandSet) unknown(word string) error {
	if word == "train" || word == "run" {
		return exit.Usagef("training needs no command word: launcher [flags] train.yaml")
	}
	var firsts []string
	for _, name := range set.listed() {
		first, _, _ := strings.Cut(name, " ")
		firsts = append(firsts, first)
	}
	for _, config := range []string{word + ".yaml", word + ".yml"} {
		if _, err := os.Stat(config); err == nil {
			return exit.Usagef("%q is neither a command nor a config file; did you mean %s?", word, config)
		}
	}
	if near, ok := nearest(word, append(firsts, "help")); ok {
		return exit.Usagef("%q is neither a command nor a config file; did you mean \"launcher %s\"?", word, near)
	}
	return exit.Usagef("%q is neither a command nor a config file; see \"launcher -help\"", word)
}

// nearest returns the candidate that word is most likely a slip for.
func nearest(word string, candidates []string) (string, bool) {
	word = strings.ToLower(word)
	best, bestDistance := "", min(len(word)-1, 2+len(word)/8)+1
	for _, candidate := range candidates {
		distance := levenshtein.ComputeDistance(word, strings.ToLower(candidate))
		if len(word) >= 3 && strings.HasPrefix(candidate, word) {
			distance = min(distance, 2)
		}
		if distance < bestDistance {
			best, bestDistance = candidate, distance
		}
	}
	return best, best != ""
}
