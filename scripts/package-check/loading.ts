/** The ways in which a program loads the package. */
import assert from 'node:assert/strict'
import { join } from 'node:path'
import { ROOT } from '../../harness/processes.js'
import { MANIFEST, type Project } from './project.js'

/** Nest's adapter needs Nest. */
const ENTRIES = Object.keys(MANIFEST.exports)
  .filter((path) => !/nest|json/.test(path))
  .map((path) => `unavez${path.slice(1)}`)

export function checkEveryEntryLoads(project: Project): void {
  project.write('all.cjs', `module.exports = [${ENTRIES.map((entry) => `require('${entry}')`).join(', ')}]`)
  project.write('all.js', ENTRIES.map((entry, index) => `export * as entry${index} from '${entry}'`).join('\n'))
  for (const file of ['all.cjs', 'all.js', 'one-copy.cjs']) project.run('node', file)
}

/** No database driver, gateway or operator tool may load before it is asked for. */
export function checkLoadsLittle(project: Project): void {
  project.write(
    'hook.js',
    `import { writeSync } from 'node:fs'\nexport const load = (url, context, next) => (writeSync(1, url + '\\n'), next(url, context))`,
  )
  project.write(
    'light.js',
    `(await import('node:module')).register('./hook.js', import.meta.url)\nfor (const part of ['', '/express', '/client']) await import('unavez' + part)`,
  )
  const loaded = project.run('node', 'light.js').match(/^file:.*/gm) ?? []
  assert.ok(loaded.length > 10)
  const own =
    /unavez\/dist\/(index\.|(model|engine|upgrade|fingerprint|ops\/keys|http|adapters|client)\/|stores\/(memory\/|kit\/|open\.))/
  assert.deepEqual(
    loaded.filter((url) => !own.test(url) && !/structured-headers|@opentelemetry\/api/.test(url)),
    [],
  )
}

const TYPED = `
import express from 'express'
import { createGuard, type Guard } from 'unavez'
import { createFetch } from 'unavez/client'
import { idempotent } from 'unavez/express'
import { openPostgres } from 'unavez/postgres'
export { startAdmin } from 'unavez/operator'
export { openSqlite } from 'unavez/sqlite'
export { testApp } from 'unavez/testing'
export async function main(): Promise<Guard> {
  const guard = createGuard({ store: await openPostgres(''), lease: '30s' })
  express().post('/:id', idempotent(guard, { tenant: (req) => req.get('merchant'), transaction: true }, express.json(), async (req, res) => {
    const { transaction, setOutcome } = guard.operationOf(req)
    // @ts-expect-error: not an outcome
    setOutcome('paid')
    res.json((await transaction.query('select 1')).rows)
  }))
  ;(await createFetch()('')).ending satisfies 'answer' | 'rejection'
  return guard
}`

/** The entries that need no package of the user's. */
const PLAIN_ENTRIES = ENTRIES.filter((entry) => !/postgres|mysql|mongodb|express|fastify|hono|koa/.test(entry))

export function checkTypes(project: Project): void {
  compile(project, PLAIN_ENTRIES.map((entry, index) => `export * as entry${index} from '${entry}'`).join('\n'))
  project.run('npm', 'install', '--ignore-scripts', 'pg', '@types/pg')
  compile(project, TYPED)
}

/** The packages' own types are checked too. */
function compile(project: Project, program: string): void {
  const files = ['typed.mts', 'typed.cts']
  for (const file of files) project.write(file, program)
  for (const module of ['nodenext', 'node16']) {
    project.run(
      join(ROOT, 'node_modules/.bin/tsc'),
      '--noEmit',
      '--strict',
      '--module',
      module,
      '--types',
      'node',
      ...files,
    )
  }
}

/** Bundles a program of the project into `folder` with esbuild's defaults for Node, and gives the bundle's path. */
export function bundle(project: Project, program: string, format: 'esm' | 'cjs', folder: string): string {
  const outfile = join(folder, `${program}-bundle.${format === 'esm' ? 'mjs' : 'cjs'}`)
  const options = ['--bundle', '--platform=node', `--format=${format}`, `--outfile=${outfile}`]
  project.run(join(ROOT, 'node_modules/.bin/esbuild'), program, ...options)
  return outfile
}
