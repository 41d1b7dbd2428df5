// Compiles src/ into dist/, with the console's static files beside their server.
import { execFileSync } from 'node:child_process'
import { chmodSync, cpSync, rmSync, writeFileSync } from 'node:fs'

process.chdir(`${import.meta.dirname}/..`)
rmSync('dist', { recursive: true, force: true })
execFileSync(process.execPath, ['node_modules/typescript/bin/tsc', '-p', 'tsconfig.build.json'], { stdio: 'inherit' })
cpSync('src', 'dist', { recursive: true, filter: (path) => !/\.(ts|json)$/.test(path) })
chmodSync('dist/cli/main.js', 0o755)
writeFileSync('dist/.built', '')
