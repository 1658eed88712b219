package policy

import (
	"encoding"
	"errors"
	"fmt"
	"reflect"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

// maxSettings bounds the expansion of YAML aliases that refer to each other.
const maxSettings = 100_000

// lines maps a setting's path, such as "secrets.token.env", to its line number.
type lines map[string]int

// of returns the line of a setting, or of its nearest ancestor that is in the file.
func (l lines) of(setting string) int {
	for l[setting] == 0 && setting != "" {
		setting = setting[:max(0, strings.LastIndexAny(setting, ".["))]
	}
	return l[setting]
}

// walk records the line numbers. It also rejects what the decoder would ignore or report without a
// line: unknown keys, bad values, and lists left empty by mistake.
func (l lines) walk(n *yaml.Node, t reflect.Type, path string) error {
	if l[path] == 0 {
		l[path] = n.Line
	}
	if n.Alias != nil {
		n = n.Alias
	}
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	wrong := func(err error) error { return fmt.Errorf("line %d: %s: %w", n.Line, path, err) }
	value, scalar := reflect.New(t).Interface().(encoding.TextUnmarshaler)
	switch kind := t.Kind(); {
	case len(l) > maxSettings:
		return wrong(fmt.Errorf("a config file has at most %d settings", maxSettings))
	case path == "namespaces" && len(n.Content) == 0:
		return wrong(errors.New("list at least one, or leave the setting out to restrict nothing"))
	case n.Tag == "!!null" && kind == reflect.Slice:
		return wrong(errors.New("give a list, or [] for none"))
	case n.Tag == "!!null" && (scalar || kind != reflect.Struct && kind != reflect.Map):
		return wrong(errors.New("give a value, or leave the setting out"))
	case n.Tag == "!!null":
	case scalar || kind != reflect.Struct && kind != reflect.Map && kind != reflect.Slice:
		if n.Kind != yaml.ScalarNode {
			return wrong(errors.New("give a single value"))
		}
		switch {
		case scalar:
			if err := value.UnmarshalText([]byte(n.Value)); err != nil {
				return wrong(err)
			}
		case t == reflect.TypeFor[time.Duration]():
			d, err := parseLifetime(n.Value)
			if err != nil {
				return wrong(err)
			}
			n.SetString(d.String()) // the decoder does not understand days
		case n.Decode(reflect.New(t).Interface()) != nil || kind == reflect.Int && n.Tag != "!!int":
			return wrong(errors.New(wanted(t)))
		}
	case kind == reflect.Slice && n.Kind != yaml.SequenceNode:
		return wrong(errors.New("give a list, such as [one, two]"))
	case kind == reflect.Slice:
		for i, item := range n.Content {
			if err := l.walk(item, t.Elem(), fmt.Sprintf("%s[%d]", path, i)); err != nil {
				return err
			}
		}
	case n.Kind != yaml.MappingNode && path == "":
		return fmt.Errorf("line %d: write the settings in YAML, as `name: value`", n.Line)
	case n.Kind != yaml.MappingNode:
		return wrong(errors.New("give settings as `name: value`"))
	default:
		return l.walkMapping(n, t, path)
	}
	return nil
}

func wanted(t reflect.Type) string {
	if t.Kind() == reflect.Bool {
		return "give true or false"
	}
	return "give a whole number"
}

func (l lines) walkMapping(n *yaml.Node, t reflect.Type, path string) error {
	for i := 0; i < len(n.Content); i += 2 {
		key := n.Content[i]
		inner := strings.TrimPrefix(path+"."+key.Value, ".")
		if earlier := l[inner]; earlier != 0 {
			return fmt.Errorf("line %d: %.100q is set on line %d too; keep one", key.Line, inner, earlier)
		}
		l[inner] = key.Line
		field, known := fieldOf(t, key.Value)
		if field == nil || key.Kind != yaml.ScalarNode || key.Tag == "!!null" || key.Tag == "!!merge" {
			return fmt.Errorf("line %d: there is no setting %.100q; here there are %s", key.Line, inner, strings.Join(known, ", "))
		}
		if err := l.walk(n.Content[i+1], field, inner); err != nil {
			return err
		}
	}
	return nil
}

// fieldOf returns the type of a key's value, or nil if the key is unknown, and the list of valid
// keys.
func fieldOf(t reflect.Type, key string) (field reflect.Type, known []string) {
	if t.Kind() == reflect.Map {
		return t.Elem(), []string{"names of your own"}
	}
	for _, f := range reflect.VisibleFields(t) {
		if name := f.Tag.Get("yaml"); name != "" && name != "-" && name[0] != ',' {
			known = append(known, name)
			if name == key {
				field = f.Type
			}
		}
	}
	return field, known
}
