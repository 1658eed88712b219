package registry

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"path/filepath"
)

// installNotebookPackages fills the current directory. $1 is Python, and $2 where a guest has its packages.
// The bytecode and the list of fonts would take an emulated guest minutes.
const installNotebookPackages = `set -e
wheel=$(echo /usr/share/python-wheels/pip-*.whl)
"$1" "$wheel/pip" install -q --no-compile --only-binary :all: --target python \
	matplotlib==3.10.9 numpy==2.4.6 pandas==2.3.3 pillow==13.0.0 ipython==9.19.1
rm -r python/jedi python/parso
find python -name tests -prune -exec rm -r {} +
"$1" -Im compileall -qq --invalidation-mode unchecked-hash -d "$2" python
PYTHONPATH=python MPLCONFIGDIR=fonts "$1" -c 'import matplotlib.font_manager'
npm install --silent --ignore-scripts --prefix . typescript@5.9.3`

func guestSite() (string, error) {
	python, err := filepath.EvalSymlinks(debianPython)
	return "/usr/local/lib/" + path.Base(python) + "/dist-packages", err
}

// NotebookPackages returns a directory with matplotlib, numpy, pandas, pillow and IPython in python/, matplotlib's
// cache in fonts/, and TypeScript in node_modules/. pip and npm download them, once, into the user's cache directory.
func NotebookPackages() (string, error) {
	site, err := guestSite()
	cache, noCache := os.UserCacheDir()
	if err = errors.Join(err, noCache); err != nil {
		return "", err
	}
	version := sha256.Sum256([]byte(installNotebookPackages + site))
	dir := filepath.Join(cache, "wsfs", "test-packages", fmt.Sprintf("notebook-%x", version[:4]))
	if _, err := os.Stat(dir); err == nil {
		return dir, nil
	} else if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil {
		return "", err
	}
	install := exec.Command("sh", "-c", installNotebookPackages, "sh", debianPython, site)
	if install.Dir, err = os.MkdirTemp(filepath.Dir(dir), "download-"); err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(install.Dir) }()
	if out, err := install.CombinedOutput(); err != nil {
		return "", fmt.Errorf("install the packages for plots: %w: %s", err, out)
	} else if err := os.Rename(install.Dir, dir); err != nil && !errors.Is(err, os.ErrExist) {
		return "", err
	}
	return dir, nil
}

// notebookLayer lies on top of nodeLayer and pythonLayer, and has NotebookPackages.
func notebookLayer() ([]byte, error) {
	dir, err := NotebookPackages()
	if err != nil {
		return nil, err
	}
	l := &layer{has: map[string]bool{}}
	site, err := guestSite()
	l.fail(err)
	l.copyDirTo(dir+"/python", site)
	l.copyDirTo(dir+"/fonts", "/root/.cache/matplotlib")
	l.copyDirTo(dir+"/node_modules/typescript", "/usr/local/lib/node_modules/typescript")
	for _, name := range []string{"libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1"} {
		l.copy("/usr/lib/x86_64-linux-gnu/" + name) // which wheels take for granted
	}
	return l.close()
}
