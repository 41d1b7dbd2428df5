// Copies the code of some packages into dist/vendor/, where it takes a fraction of the room of an install.
// A package that reads from the network stays a dependency, so that users get its fixes without waiting for ours.
// So does one that a user's program must share with unavez, as it does prom-client and OpenTelemetry's API.
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { posix } from 'node:path'
import { build } from 'esbuild'

const FOLDER = 'dist/vendor'
const FOR_THE_LIBRARY = ['zod']
const FOR_THE_COMMANDS = ['commander', 'csv-parse', 'csv-parse/sync', 'pino', 'yaml']
/** CommonJS code needs it inside an ES module. Only the commands get it, since nobody bundles those. */
const REQUIRE = "import { createRequire } from 'node:module'\nconst require = createRequire(import.meta.url)"

/** Half of zod is its messages in other languages. It imports the English ones by another path. */
const NO_LOCALES = {
  name: 'no-locales',
  setup: ({ onLoad }) => onLoad({ filter: /zod.v4.locales.index\.js$/ }, () => ({ contents: 'export {}' })),
}

const fileOf = (name) => `${FOLDER}/${name.replace('/', '-')}.js`

/** Makes the copies, and points the imports of `modules` at them. No public type may name one of these packages. */
export async function vendor(modules) {
  mkdirSync(FOLDER)
  const inputs = [...(await copy(FOR_THE_LIBRARY, '')), ...(await copy(FOR_THE_COMMANDS, REQUIRE))]
  writeFileSync(`${FOLDER}/LICENSES.md`, licencesOf(inputs))
  for (const module of modules) {
    const text = readFileSync(module, 'utf8').replace(/(?<=\bfrom '|\bimport\(')[^']+(?=')/g, (name) =>
      [...FOR_THE_LIBRARY, ...FOR_THE_COMMANDS].includes(name)
        ? posix.relative(posix.dirname(module), fileOf(name))
        : name,
    )
    writeFileSync(module, text)
  }
}

/** Gives the files that went into the copies. */
async function copy(names, banner) {
  for (const name of names) {
    // `export *` would find no names in a CommonJS package.
    const exported = Object.keys(await import(name)).filter((key) => key !== 'module.exports')
    writeFileSync(fileOf(name), `export { ${exported} } from '${name}'`)
  }
  const { metafile } = await build({
    entryPoints: names.map(fileOf),
    outdir: FOLDER,
    allowOverwrite: true,
    banner: { js: `/*! See LICENSES.md in unavez/dist/vendor. */\n${banner}` },
    bundle: true,
    splitting: true,
    format: 'esm',
    platform: 'node',
    minifyWhitespace: true,
    lineLimit: 200,
    metafile: true,
    plugins: [NO_LOCALES],
  })
  return Object.keys(metafile.inputs)
}

function licencesOf(inputs) {
  const folders = new Set(inputs.flatMap((path) => /^.*node_modules\/(@[^/]+\/)?[^/]+/.exec(path)?.[0] ?? []))
  const sections = [...folders].sort().map((folder) => {
    const { name, version } = JSON.parse(readFileSync(`${folder}/package.json`, 'utf8'))
    const licence = readdirSync(folder).find((file) => /^licen[cs]e/i.test(file))
    if (!licence) throw new Error(`${name} has no licence file, so it cannot be copied`)
    return `## ${name} ${version}\n\n${readFileSync(`${folder}/${licence}`, 'utf8').trim()}\n`
  })
  return ['# The packages that are copied here\n', ...sections].join('\n')
}
