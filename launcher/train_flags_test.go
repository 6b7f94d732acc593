package main

import (
	"flag"
	"strings"
	"testing"
)

func TestAHostFileAfterHIsNotTakenForAHost(t *testing.T) {
	var f trainFlags
	flags := flag.NewFlagSet("launcher", flag.ContinueOnError)
	f.define(flags)
	if err := flags.Parse([]string{"-H", "main.go"}); err != nil {
		t.Fatal(err)
	}
	if _, _, err := f.job(flags); err == nil || !strings.Contains(err.Error(), "-hostfile main.go") {
		t.Errorf("got %v", err)
	}
}
