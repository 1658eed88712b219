package policy

import "testing"

func TestBuiltinAliases(t *testing.T) {
	const python, node = "microsandbox/python", "microsandbox/node"
	for _, c := range []struct{ config, name, want string }{
		{"", python, "python:3.11-slim"},
		{"", node, "node:22-slim"},
		{"", "base", "e2bdev/base"},
		{"", "code-interpreter-v1", "e2bdev/code-interpreter"},
		{"image_aliases: {microsandbox/node: mine}", node, "mine"},
		{"image_aliases: {'python:3.11-slim': mirror}", python, "mirror"},
		{"namespaces: {default: {images: ['node:*']}}", node, "node:22-slim"},
		{"namespaces: {default: {images: ['microsandbox/*']}}", node, "node:22-slim"},
		{"namespaces: {default: {images: []}}", python, "python:3.11-slim"},
		{"namespaces: {default: {images: []}}", node, ""},
		{"namespaces: {default: {defaults: {image: other}}}", python, ""},
	} {
		config, err := parse([]byte("version: 1\n" + c.config))
		if err != nil {
			t.Fatal(err)
		}
		if got, err := config.Namespace("default").Image(c.name); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("with %q, %s is %q, %v; want %q", c.config, c.name, got, err, c.want)
		}
	}
}

func TestAnOwnImageNeedsItsOwnGrant(t *testing.T) {
	for text, want := range map[string]bool{
		"": true, "namespaces: {default: {images: [base]}}": true, "namespaces: {default: {defaults: {image: base}}}": true,
		"image_aliases: {base: mine}": false, "namespaces: {default: {images: [e2bdev/base]}}": false,
	} {
		config, err := parse([]byte("version: 1\n" + text))
		if err != nil {
			t.Fatal(err)
		}
		if got := config.Namespace("default").PrefersOwnImage("base"); got != want {
			t.Errorf("with %q, got %v", text, got)
		}
	}
}
