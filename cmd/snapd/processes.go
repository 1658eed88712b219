package main

import "github.com/spf13/cobra"

func (a *app) processCommands() []*cobra.Command { return nil }
