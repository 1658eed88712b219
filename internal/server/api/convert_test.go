package api

import (
	"reflect"
	"slices"
	"testing"
	"time"
)

// fill gives v, and all that it holds, a value other than zero.
func fill(v reflect.Value) {
	switch v.Kind() {
	case reflect.Struct:
		if v.Type() == reflect.TypeFor[time.Time]() {
			v.Set(reflect.ValueOf(time.Unix(1, 0)))
			return
		}
		for i := range v.NumField() {
			fill(v.Field(i))
		}
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0))
	case reflect.Map:
		v.Set(reflect.MakeMap(v.Type()))
	case reflect.String:
		v.SetString("\xff") // which is not UTF-8, so names get their Base64 too
	case reflect.Bool:
		v.SetBool(true)
	default:
		v.Set(reflect.ValueOf(7).Convert(v.Type()))
	}
}

// A field that is added on both sides must also be added to its conversion.
func TestConversionsFillEveryField(t *testing.T) {
	leftOut := []string{"client.Event.Error", "model.Spec.NameByID", "model.Spec.AddUser"}
	for _, field := range []string{"RepeatKey", "InheritEnv", "Headers", "KeepStats", "Stored", "ExpireStopped", "RenewedTTL", "WorkDir", "StoreOwners"} {
		leftOut = append(leftOut, "model.Spec."+field)
	}
	for _, conversion := range []any{fromSpec, toSandbox, toCheckpoint, fromCommand, toEvent, toOutput, toStats, toHealth, toFileInfo, toUsage, toOwnerUsage} {
		f := reflect.ValueOf(conversion)
		in := reflect.New(f.Type().In(0)).Elem()
		fill(in)
		out := f.Call([]reflect.Value{in})[0]
		for _, field := range reflect.VisibleFields(out.Type()) {
			name := out.Type().String() + "." + field.Name
			if out.FieldByIndex(field.Index).IsZero() && !slices.Contains(leftOut, name) {
				t.Errorf("%s is not set", name)
			}
		}
	}
}

func TestSecondsKeepTheirMeaning(t *testing.T) {
	for _, s := range []float64{0, -1, 1.1, 1234.567, 315_360_000} {
		if back := inSeconds(seconds(s)); back != s {
			t.Errorf("%v came back as %v", s, back)
		}
	}
	if tiny, huge, negative := seconds(1e-30), seconds(1e300), seconds(-1e-30); tiny <= 0 || huge < 100*365*24*time.Hour || negative >= 0 {
		t.Errorf("got %v, %v and %v", tiny, huge, negative)
	}
}
