package main

import (
	"context"
	"flag"
	"fmt"

	"github.com/drover-ml/drover/internal/version"
)

func init() {
	register(command{
		name:     "version",
		summary:  "print the version and the commit that this was built from",
		examples: "launcher version",
		run: func(_ context.Context, flags *flag.FlagSet, args []string) error {
			if _, err := parseExactly(flags, args); err != nil {
				return err
			}
			fmt.Println("drover", version.Describe())
			return nil
		},
	})
}
