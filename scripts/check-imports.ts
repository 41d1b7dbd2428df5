// Imports point down the layers, never up, and each layer takes only its own dependencies.
import { readdirSync, readFileSync } from 'node:fs'
import { dirname, join, sep } from 'node:path'

interface Layer {
  readonly layers: readonly string[]
  readonly packages: RegExp
}

const LAYERS: Record<string, Layer> = {
  'src/upgrade': { layers: ['src/core'], packages: /^$/ },
  'src/core': { layers: ['src/upgrade'], packages: /^(node:(crypto|zlib|module|path)|@opentelemetry\/api)$/ },
  'src/stores': {
    layers: ['src/core'],
    packages: /^(node:.*|pg|@redis\/client|mongodb|mysql2(\/promise)?)$/,
  },
  'src/fingerprint': { layers: ['src/core'], packages: /^node:crypto$/ },
  'src/work': { layers: ['src/core', 'src/fingerprint'], packages: /^$/ },
  'src/once': { layers: ['src/core', 'src/fingerprint', 'src/work'], packages: /^$/ },
  'src/keys': { layers: ['src/core', 'src/fingerprint', 'src/work', 'src/http'], packages: /^$/ },
  'src/http': { layers: ['src/core', 'src/fingerprint', 'src/work'], packages: /^(node:.*|structured-headers)$/ },
  'src/client': { layers: [], packages: /^$/ },
  // Our own adapters have only what `unavez/adapter` gives to anybody's.
  'src/adapters': { layers: [], packages: /^(node:.*|express|fastify|hono|koa|@nestjs\/(common|core)|rxjs)$/ },
  'src/adapter-suite': {
    layers: ['src/core', 'src/http', 'src/keys', 'src/stores'],
    packages: /^node:/,
  },
  'src/testing': { layers: ['src/core', 'src/stores'], packages: /^node:/ },
  'src/adapters/kit': {
    layers: ['src/core', 'src/fingerprint', 'src/work', 'src/keys', 'src/http'],
    packages: /^node:/,
  },
  'src/check': { layers: ['src/core', 'src/fingerprint', 'src/keys', 'src/http'], packages: /^node:/ },
  'src/operator': {
    layers: ['src/core', 'src/fingerprint', 'src/keys', 'src/http'],
    packages: /^(node:.*|prom-client|zod)$/,
  },
  'src/gateway': {
    layers: ['src/core', 'src/fingerprint', 'src/keys', 'src/http'],
    packages: /^(node:.*|undici|jose|yaml|zod)$/,
  },
  'src/cli': {
    layers: [
      'src/core',
      'src/fingerprint',
      'src/keys',
      'src/http',
      'src/stores',
      'src/check',
      'src/operator',
      'src/gateway',
    ],
    packages: /^(node:.*|commander|csv-parse\/sync|pino)$/,
  },
  // Only what users can import.
  'apps/payments': { layers: [], packages: /./ },
}

const problems: string[] = []
for (const [folder, { layers, packages }] of Object.entries(LAYERS)) {
  for (const name of readdirSync(folder, { recursive: true, encoding: 'utf8' }).filter((file) =>
    file.endsWith('.ts'),
  )) {
    const file = join(folder, name)
    const inKit = file.startsWith(join('src', 'adapters', 'kit'))
    if (folder === 'src/adapters' && inKit) continue
    for (const [, specifier = ''] of readFileSync(file, 'utf8').matchAll(
      /(?:\bfrom |\bimport\(|^import )'([^']+)'/gm,
    )) {
      const target = join(dirname(file), specifier).replaceAll(sep, '/')
      const allowed = specifier.startsWith('.')
        ? [folder, ...layers].some((layer) => target.startsWith(`${layer}/`))
        : packages.test(specifier)
      const pastKitsEntry = !inKit && /^src\/adapters\/kit\/(?!index\.js$)/.test(target)
      if (!allowed || pastKitsEntry) problems.push(`${file} may not import ${specifier}`)
    }
  }
}
for (const name of readdirSync('src', { withFileTypes: true })) {
  if (name.isDirectory() && !LAYERS[`src/${name.name}`]) problems.push(`src/${name.name} has no place among the layers`)
}
if (/\bimport\b[^\n]*'/.test(readFileSync('proof/simulator/auditor.ts', 'utf8')))
  problems.push("the simulator's auditor must import nothing")

console.log(problems.join('\n') || 'Imports point the right way.')
process.exitCode = problems.length > 0 ? 1 : 0
