// Imports point down the layers, never up or in a circle, and each layer takes only its own dependencies.
import { readdirSync, readFileSync } from 'node:fs'
import { posix } from 'node:path'

interface Layer {
  readonly layers: readonly string[]
  readonly packages: RegExp
}

const NONE = /^$/
const ENGINE = ['src/model', 'src/fingerprint', 'src/engine']
const HTTP = [...ENGINE, 'src/http']

/** A file belongs to the first of these folders that holds it. */
const LAYERS: Record<string, Layer> = {
  'src/model': { layers: [], packages: NONE },
  'src/fingerprint': { layers: ['src/model'], packages: /^node:crypto$/ },
  'src/upgrade': { layers: [...ENGINE, 'src/stores'], packages: /^node:/ },
  'src/engine': {
    layers: [...ENGINE, 'src/upgrade'],
    packages: /^(node:(crypto|zlib|module|path)|@opentelemetry\/api)$/,
  },
  'src/stores': {
    layers: [...ENGINE, 'src/upgrade'],
    packages: /^(node:.*|pg|@redis\/client|mongodb|mysql2(\/promise)?)$/,
  },
  'src/http': { layers: [...ENGINE, 'src/upgrade'], packages: /^(node:.*|structured-headers)$/ },
  'src/client': { layers: [], packages: NONE },
  'src/testing': { layers: [...ENGINE, 'src/stores'], packages: /^node:/ },
  'src/adapters/kit': { layers: HTTP, packages: /^node:/ },
  'src/adapters/suite': { layers: [...HTTP, 'src/ops/keys', 'src/stores'], packages: /^node:/ },
  // Our own adapters have only what `unavez/adapter` gives to anybody's.
  'src/adapters': {
    layers: ['src/adapters/kit/index.ts'],
    packages: /^(node:.*|express|fastify|hono(\/route)?|koa|@nestjs\/(common|core)|rxjs)$/,
  },
  'src/gateway': { layers: [...HTTP, 'src/upgrade'], packages: /^(node:.*|undici|jose|yaml|zod)$/ },
  'src/ops/keys': { layers: [...HTTP, 'src/upgrade'], packages: NONE },
  'src/ops/statement': { layers: [...HTTP, 'src/ops/keys'], packages: /^node:zlib$/ },
  'src/ops/check': { layers: [...HTTP, 'src/ops/keys'], packages: /^node:/ },
  'src/ops/console': { layers: [...HTTP, 'src/ops/keys'], packages: /^(node:.*|prom-client|zod)$/ },
  'src/ops/commands': {
    layers: [...HTTP, 'src/stores', 'src/upgrade', 'src/gateway', 'src/ops'],
    packages: /^(node:.*|commander|csv-parse(\/sync)?|pino)$/,
  },
  // Only what users can import.
  'apps/payments': { layers: [], packages: /./ },
}

const isIn = (path: string, folder: string): boolean => path === folder || path.startsWith(`${folder}/`)
const layerOf = (path: string): string | undefined => Object.keys(LAYERS).find((folder) => isIn(path, folder))

const problems: string[] = []
const imports = new Map<string, string[]>()
for (const root of ['src', 'apps']) {
  for (const name of readdirSync(root, { recursive: true, encoding: 'utf8' })) {
    if (name.endsWith('.ts') && name !== 'index.ts') checkFile(`${root}/${name.replaceAll('\\', '/')}`)
  }
}
const checked = new Set<string>()
for (const file of imports.keys()) findCircles(file, [])
for (const auditor of ['proof/simulator/auditor.ts', 'proof/simulator/operations/auditor.ts']) {
  if (/\bimport\b[^\n]*'/.test(readFileSync(auditor, 'utf8'))) problems.push(`${auditor} must import nothing`)
}

console.log(problems.join('\n') || 'Imports point the right way.')
process.exitCode = problems.length > 0 ? 1 : 0

function checkFile(file: string): void {
  const folder = layerOf(file) ?? ''
  const layer = LAYERS[folder]
  if (!layer) return void problems.push(`${file} has no place among the layers`)
  const targets: string[] = []
  for (const [, specifier = ''] of readFileSync(file, 'utf8').matchAll(/(?:\bfrom |\bimport\(|^import )'([^']+)'/gm)) {
    const target = posix.join(posix.dirname(file), specifier).replace(/\.js$/, '.ts')
    const isAllowed = specifier.startsWith('.')
      ? layerOf(target) === folder || layer.layers.some((other) => isIn(target, other))
      : layer.packages.test(specifier)
    if (!isAllowed) problems.push(`${file} may not import ${specifier}`)
    targets.push(target)
  }
  imports.set(file, targets)
}

/** An import of types counts too, since a reader must follow it. */
function findCircles(file: string, path: readonly string[]): void {
  if (path.includes(file))
    return void problems.push(`A circle: ${[...path.slice(path.indexOf(file)), file].join(' > ')}`)
  if (checked.has(file)) return
  for (const target of new Set(imports.get(file))) findCircles(target, [...path, file])
  checked.add(file)
}
