// Drives the sandbox that its argument names through E2B's published SDK. test_e2b_envd.py runs it.
import assert from 'node:assert/strict'
import { CommandExitError, FileNotFoundError, Sandbox } from 'e2b'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL', 'E2B_VOLUME_API_URL']) {
  assert.equal(new URL(process.env[name]).hostname, '127.0.0.1', `${name} must keep the SDK from its vendor`)
}
assert.equal(process.env.E2B_DOMAIN, 'localhost')

const sandbox = await Sandbox.connect(process.argv[2], { requestTimeoutMs: 120_000 })
const { commands, files } = sandbox
const patient = { timeoutMs: 0 }

assert.ok(await files.makeDir('node'))
let see
const seen = new Promise((resolve) => (see = resolve))
const watch = await files.watchDir('node', (e) => e.type === 'write' && see(e), { includeEntry: true, ...patient })
await files.write('node/a.txt', 'one', { gzip: true, metadata: { by: 'node' } })
const { name, entry } = await seen
assert.deepEqual([name, entry.size, entry.owner, entry.metadata], ['a.txt', 3, 'user', { by: 'node' }])
await watch.stop()

const form = new FormData()
form.append('file', ' two')
assert.ok((await fetch(await sandbox.uploadUrl('node/b.txt'), { method: 'POST', body: form })).ok)
assert.equal(await files.read('node/b.txt'), ' two')
await assert.rejects(files.read('node/missing'), FileNotFoundError)

const cat = await commands.run('cat *.txt -; exit 3', { cwd: 'node', background: true, stdin: true, ...patient })
assert.ok((await commands.list()).some((p) => p.pid === cat.pid && p.cwd === 'node'))
await cat.sendStdin(' three')
await cat.closeStdin()
await assert.rejects(cat.wait(), (e) => e instanceof CommandExitError && e.exitCode === 3 && e.stdout === 'one two three')
console.log('done')
