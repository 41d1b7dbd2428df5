// Compiles src/ into dist/.
import { execFileSync } from 'node:child_process'
import { chmodSync, cpSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { posix } from 'node:path'
import { pathToFileURL } from 'node:url'
import { build } from 'esbuild'
import { vendor } from './vendor.js'

process.chdir(`${import.meta.dirname}/..`)
rmSync('dist', { recursive: true, force: true })
execFileSync(process.execPath, ['node_modules/typescript/bin/tsc', '-p', 'tsconfig.build.json'], { stdio: 'inherit' })
await embedPage()
await vendor(builtModules())
await buildCommonJs()
chmodSync('dist/ops/commands/main.js', 0o755)
writeFileSync('dist/.built', '')

function builtModules() {
  const names = readdirSync('dist', { recursive: true }).filter((name) => name.endsWith('.js'))
  return names.map((name) => `dist/${name.replaceAll('\\', '/')}`)
}

/** A bundle has no folder to read the console's files from. */
async function embedPage() {
  const [folder, module] = ['ops/console/page', 'dist/ops/console/page-files.js']
  cpSync(`src/${folder}`, `dist/${folder}`, { recursive: true, filter: (path) => !path.endsWith('.ts') })
  const { pageFiles } = await import(pathToFileURL(module))
  writeFileSync(module, `export const pageFiles = () => (${JSON.stringify(pageFiles(), null, 2)})\n`)
  rmSync(`dist/${folder}`, { recursive: true })
}

/**
 * For loaders that cannot require an ES module, as Jest's cannot. `exports` gives every other loader the ES modules,
 * even for `require`, so that a program never has two copies of a class. It is one file, since hundreds of small ones
 * take far more room, and each module in it still runs only when an entry needs it.
 */
async function buildCommonJs() {
  const entries = Object.values(JSON.parse(readFileSync('package.json', 'utf8')).exports).filter((one) => one.require)
  const loaders = entries.map((entry) => `exports['${entry.default}'] = () => require('${entry.default}')`)
  const outfile = 'dist/cjs/all.js'
  await build({
    stdin: { contents: loaders.join('\n'), resolveDir: '.' },
    outfile,
    bundle: true,
    packages: 'external',
    format: 'cjs',
    platform: 'node',
    keepNames: true,
    minifyWhitespace: true,
    lineLimit: 200,
    supported: { 'dynamic-import': false },
  })
  writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n')
  for (const entry of entries) {
    const folder = posix.dirname(entry.require.default)
    mkdirSync(folder, { recursive: true })
    const all = `./${posix.relative(folder, outfile)}`
    writeFileSync(entry.require.default, `module.exports = require('${all}')['${entry.default}']()\n`)
    // The types have one copy too.
    const ignoreOldRule = '// @ts-ignore: before version 5.8, TypeScript did not let CommonJS name an ES module'
    writeFileSync(entry.require.types, `${ignoreOldRule}\nexport * from '${posix.relative(folder, entry.default)}'\n`)
  }
}
