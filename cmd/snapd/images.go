package main

import "github.com/spf13/cobra"

func (a *app) imageCommands() []*cobra.Command { return nil }
