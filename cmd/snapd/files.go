package main

import "github.com/spf13/cobra"

func (a *app) fileCommands() []*cobra.Command { return nil }
