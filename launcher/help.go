package main

import (
	"flag"
	"fmt"
	"io"
	"strings"
)

const helpColumns = 100

// printOverview lists the commands.
func (set commandSet) printOverview(w io.Writer) {
	fmt.Fprint(w, "Drover trains one model on many GPUs.\n\n")
	printUsage(w, set[""])
	set.printCommands(w)
	fmt.Fprint(w, "\nNew here? Try \"launcher init\", then \"launcher train.yaml\".\n")
}

func (set commandSet) printCommands(w io.Writer) {
	var rows [][2]string
	for _, name := range set.listed() {
		rows = append(rows, [2]string{name, firstLine(set[name].summary)})
	}
	printTable(w, "Commands (each takes -help)", rows)
}

// printHelp describes cmd, whose run has defined flags.
func (set commandSet) printHelp(w io.Writer, cmd command, flags *flag.FlagSet) {
	summary := strings.TrimSpace(cmd.summary)
	fmt.Fprintf(w, "%s: %s\n\n", cmd.title(), summary)
	printUsage(w, cmd)
	var rows [][2]string
	flags.VisitAll(func(f *flag.Flag) {
		placeholder, text := flag.UnquoteUsage(f)
		switch f.DefValue {
		case "", "0", "0s", "false", "[]":
		default:
			if !strings.Contains(strings.ToLower(text), "default") {
				text += " (default " + f.DefValue + ")"
			}
		}
		rows = append(rows, [2]string{strings.TrimSpace("-" + f.Name + " " + placeholder), text})
	})
	printTable(w, "Flags", rows)
	if cmd.name == "" {
		set.printCommands(w)
	}
	fmt.Fprint(w, "\nExamples:\n")
	for line := range strings.Lines(strings.TrimSpace(cmd.examples)) {
		fmt.Fprintln(w, strings.TrimRight("  "+strings.TrimSpace(line), " "))
	}
}

func printUsage(w io.Writer, cmd command) {
	fmt.Fprint(w, "Usage:\n")
	for form := range strings.SplitSeq(strings.TrimSpace(cmd.usage), "\n") {
		fmt.Fprintf(w, "  %s\n", strings.TrimSpace(cmd.title()+" "+strings.TrimSpace(form)))
	}
}

// printTable prints names beside their descriptions, which it wraps.
func printTable(w io.Writer, heading string, rows [][2]string) {
	if len(rows) == 0 {
		return
	}
	width := 0
	for _, row := range rows {
		width = max(width, len(row[0]))
	}
	fmt.Fprintf(w, "\n%s:\n", heading)
	for _, row := range rows {
		margin := fmt.Sprintf("  %-*s ", width, row[0])
		line := margin
		for word := range strings.FieldsSeq(row[1]) {
			if len(line) > len(margin) && len(line)+1+len(word) > helpColumns {
				fmt.Fprintln(w, line)
				line = strings.Repeat(" ", len(margin))
			}
			line += " " + word
		}
		fmt.Fprintln(w, line)
	}
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return line
}
