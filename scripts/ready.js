// Installs and builds whatever is missing or stale, so that each npm script works in a fresh clone.
import { execSync } from 'node:child_process'
import { readdirSync, statSync } from 'node:fs'

process.chdir(`${import.meta.dirname}/..`)
const changedAt = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0
// Standard output is left to the script that follows.
const run = (command) => execSync(command, { stdio: ['ignore', 2, 2] })

if (changedAt('node_modules/.package-lock.json') < changedAt('package-lock.json')) {
  console.error('Installing. SQLite may have to be compiled, which takes a minute or two.')
  run('npm ci --include=dev')
}
const sources = readdirSync('src', { recursive: true }).map((path) => changedAt(`src/${path}`))
if (changedAt('dist/.built') < Math.max(...sources)) run('node scripts/build.js')
