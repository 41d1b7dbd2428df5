import { Process } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import { at, type Listening, listening } from './http.js'
import { race, ratio, type Timing, type Verdict } from './rounds.js'

const LEASE_MS = 3000

/** Both in Fastify, on one PostgreSQL, with steps that do nothing. */
export async function besideDbos(timing: Timing): Promise<Verdict[]> {
  const { url } = await startStore('postgres')
  const start = (kind: string): Promise<Listening> => listening('--import', 'tsx', 'bench/stepped-server.ts', kind, url)
  const [dbos, ours] = [await start('dbos'), await start('unavez')]
  const verdicts: Verdict[] = []
  for (const [steps, what] of [
    [1, 'One step'],
    [3, 'Three steps'],
  ] as const) {
    const contenders = { DBOS: at(dbos, 'new', `/pay/${steps}`), unavez: at(ours, 'new', `/pay/${steps}`) }
    const samples = await race(`${what} on PostgreSQL`, contenders, timing)
    verdicts.push(
      ratio(`${what} on PostgreSQL, against DBOS`, samples.unavez, samples.DBOS, steps === 3 ? 8 : undefined),
    )
  }
  return verdicts
}

/** The time from a `kill -9` between two steps until another process has finished the operation, less the lease. */
export async function resumingAfterKill(): Promise<Verdict[]> {
  const lateMs: number[] = []
  for (const kind of ['sqlite', 'postgres', 'redis'] as const) {
    const { url } = await startStore(kind)
    const start = (role: string): Process =>
      new Process(process.execPath, ['--import', 'tsx', 'bench/resuming-process.ts', url, `${LEASE_MS}`, role])
    const survivor = start('survivor')
    await survivor.printed(/ready/)
    const victim = start('victim')
    for (const way of ['retried', 'defined']) await victim.printed(new RegExp(`${way} is between`))
    const killedAt = Date.now()
    await victim.kill()
    for (const way of ['retried', 'defined']) {
      const finishedAt = Number(await survivor.printed(new RegExp(`${way} finished at (\\d+)`)))
      lateMs.push(finishedAt - killedAt - LEASE_MS)
      console.log(
        `${kind}, ${way}: finished ${finishedAt - killedAt} ms after the kill, with a lease of ${LEASE_MS} ms`,
      )
    }
    await survivor.kill()
  }
  const latest = Math.max(...lateMs)
  const measure = 'From a kill between steps to the finish, beyond the lease, at worst'
  return [{ measure, target: '≤ 1000 ms', measured: `${latest} ms`, met: latest <= 1000 }]
}
