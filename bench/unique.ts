import { startStore } from '../harness/stores.js'
import { at, listening } from './http.js'
import { race, ratio, type Timing, type Verdict } from './rounds.js'

const STORES = { sqlite: 'SQLite', postgres: 'PostgreSQL', redis: 'Redis' } as const

/** Two routes of one Fastify server, which differ only in `unique`. Each request has a new key and a new order. */
export async function costOfUnique(timing: Timing): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [kind, name] of Object.entries(STORES) as [keyof typeof STORES, string][]) {
    const server = await listening('--import', 'tsx', 'bench/unique-server.ts', (await startStore(kind)).url)
    const contenders = { without: at(server, 'new', '/plain'), 'with unique': at(server, 'new', '/unique') }
    const samples = await race(`New orders on ${name}`, contenders, timing)
    verdicts.push(ratio(`New orders with unique on ${name}, against none`, samples['with unique'], samples.without))
    await server.process.kill()
  }
  return verdicts
}
