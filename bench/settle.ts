import { execFile } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { idempotent } from '../dist/adapters/fetch.js'
import { createGuard, openStore } from '../dist/index.js'
import { CLI, cleanUp, scratchFolder } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import { inParallel } from '../src/ops/keys/parallel.js'
import { TENANT } from './payment.js'
import type { Verdict } from './rounds.js'

const STORES = { sqlite: 'SQLite', postgres: 'PostgreSQL', redis: 'Redis' } as const
const logger = { info() {}, warn() {}, error() {} }

/** An outage leaves keys unknown, and one command settles them: every other one as paid. Then each is retried. */
export async function settleFromFile(count: number): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [kind, name] of Object.entries(STORES) as [keyof typeof STORES, string][]) {
    const { url } = await startStore(kind)
    const store = await openStore(url)
    const guard = createGuard({ store, logger })
    let status = 502
    const handle = idempotent(guard, { tenant: TENANT }, () => new Response('ran', { status }))
    const pay = async (key: string): Promise<string> => {
      const request = new Request('http://api.test/pay', { method: 'POST', headers: { 'idempotency-key': key } })
      return (await handle(request)).text()
    }
    const keys = Array.from({ length: count }, () => randomUUID())
    await inParallel(keys, pay)

    const file = join(scratchFolder(), 'verdicts.csv')
    const rows = keys.map(
      (key, at) => `${TENANT},${key},${at % 2 ? 'not-executed,,' : `executed,201,"{""id"":${at}}"`}`,
    )
    writeFileSync(file, ['tenant,key,outcome,status,body', ...rows].join('\n'))
    const flags = ['--from-csv', file, '--store', url, '--reason', 'benchmark', '--force', '--yes']
    const startedAt = performance.now()
    await promisify(execFile)(process.execPath, [CLI, 'keys', 'resolve', ...flags])
    const seconds = (performance.now() - startedAt) / 1000

    status = 201
    const right = (await inParallel(keys, pay)).filter((text, at) => text === (at % 2 ? 'ran' : `{"id":${at}}`)).length
    verdicts.push({
      measure: `${name}, ${count.toLocaleString('en')} unknown keys settled from one file`,
      target: '< 60 s',
      measured: `${seconds.toFixed(1)} s, and ${right.toLocaleString('en')} retries got what it said`,
      met: seconds < 60 && right === count,
    })
    await guard.close()
    await store.close()
    cleanUp()
  }
  return verdicts
}
