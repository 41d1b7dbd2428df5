import { startPostgres } from '../harness/postgres.js'
import { ROOT } from '../harness/processes.js'
import { startRedis } from '../harness/redis.js'
import { releasedVersion } from '../harness/released.js'
import { at, type Listening, listening, load, REPLAYED_KEYS } from './http.js'
import { race, ratio, type Timing, type Verdict } from './rounds.js'

const SERVERS = {
  // No rewrite of the log, which would fall into somebody else's round.
  Redis: () => startRedis({ 'auto-aof-rewrite-percentage': '0' }),
  PostgreSQL: () => startPostgres(),
}

/** A route without steps, beside the same route on the last release. Each has a store of its own. */
export async function besideRelease(timing: Timing): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [name, startServer] of Object.entries(SERVERS)) {
    const start = async (root: string): Promise<Listening> =>
      listening('--import', 'tsx', 'bench/server.ts', 'unavez', (await startServer()).url, root)
    const [released, ours] = await Promise.all([releasedVersion().then(start), start(ROOT)])
    for (const { port } of [released, ours]) await load({ port, path: '/pay', keys: 'remember', count: REPLAYED_KEYS })
    for (const [what, keys] of [
      ['new keys', 'new'],
      ['replays', 'replay'],
    ] as const) {
      const title = `Fastify on ${name}, ${what}`
      const samples = await race(title, { '0.1.0': at(released, keys), 'this version': at(ours, keys) }, timing)
      verdicts.push(ratio(`${title}, against 0.1.0`, samples['this version'], samples['0.1.0'], 1))
    }
  }
  return verdicts
}
