// Compiles src/ into dist/.
import { execFileSync } from 'node:child_process'
import { chmodSync, cpSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { posix } from 'node:path'
import { pathToFileURL } from 'node:url'
import { build } from 'esbuild'

process.chdir(`${import.meta.dirname}/..`)
rmSync('dist', { recursive: true, force: true })
execFileSync(process.execPath, ['node_modules/typescript/bin/tsc', '-p', 'tsconfig.build.json'], { stdio: 'inherit' })
await embedPage()
await includeZod()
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

/** Installed, zod takes 8 MB. As one file it takes under a tenth of that, and none of our public types names it. */
async function includeZod() {
  const outfile = 'dist/vendor/zod.js'
  const stdin = { contents: "export * from 'zod'", resolveDir: '.' }
  const banner = { js: `/*! zod\n\n${readFileSync('node_modules/zod/LICENSE', 'utf8')}*/` }
  await build({ stdin, banner, outfile, bundle: true, format: 'esm', minifyWhitespace: true, lineLimit: 200 })
  for (const module of builtModules()) {
    const text = readFileSync(module, 'utf8')
    const from = `from '${posix.relative(posix.dirname(module), outfile)}'`
    if (text.includes("from 'zod'")) writeFileSync(module, text.replace("from 'zod'", from))
  }
}

/**
 * For loaders that cannot require an ES module, as Jest's cannot. `exports` gives every other loader the ES modules,
 * even for `require`, so that a program never has two copies of a class.
 */
async function buildCommonJs() {
  await build({
    entryPoints: builtModules().filter((module) => !/^dist\/(ops\/(commands|check)|gateway)\//.test(module)),
    outbase: 'dist',
    outdir: 'dist/cjs',
    format: 'cjs',
    platform: 'node',
    supported: { 'dynamic-import': false },
  })
  writeFileSync('dist/cjs/package.json', '{ "type": "commonjs" }\n')
  // The types have one copy too.
  for (const entry of Object.values(JSON.parse(readFileSync('package.json', 'utf8')).exports)) {
    if (!entry.require) continue
    const folder = posix.dirname(entry.require.types)
    mkdirSync(folder, { recursive: true })
    const ignoreOldRule = '// @ts-ignore: before version 5.8, TypeScript did not let CommonJS name an ES module'
    writeFileSync(entry.require.types, `${ignoreOldRule}\nexport * from '${posix.relative(folder, entry.default)}'\n`)
  }
}
