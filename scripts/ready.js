// Installs and builds whatever is missing or stale, so that each npm script works in a fresh clone.
import { execSync } from 'node:child_process'
import { readdirSync, statSync } from 'node:fs'

process.chdir(`${import.meta.dirname}/..`)
const changedAt = (path) => statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0
// Standard output is left to the script that follows.
const run = (command, cwd) => execSync(command, { cwd, stdio: ['ignore', 2, 2] })

// Arguments name further packages that the script needs.
for (const folder of ['.', ...process.argv.slice(2)]) {
  if (changedAt(`${folder}/node_modules/.package-lock.json`) >= changedAt(`${folder}/package-lock.json`)) continue
  if (folder === '.') console.error('Installing. SQLite may have to be compiled, which takes a minute or two.')
  run('npm ci --include=dev', folder)
}
const sources = readdirSync('src', { recursive: true }).map((path) => changedAt(`src/${path}`))
if (changedAt('dist/.built') < Math.max(...sources)) run('node scripts/build.js')
