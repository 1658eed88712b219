package main

import "github.com/spf13/cobra"

func (a *app) portCommands() []*cobra.Command { return nil }
