/** The keys that an upstream's graceful restarts leave unknown, with and without a drain. */
import { execFile } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { loadavg } from 'node:os'
import { setTimeout as sleep } from 'node:timers/promises'
import { promisify } from 'node:util'
import { Pool } from 'undici'
import { CLI, until } from '../harness/processes.js'
import { findProgram, has } from '../harness/programs.js'
import { startStore } from '../harness/stores.js'
import {
  behindBalancer,
  goUpstreams,
  type Restartable,
  startNginx,
  startNodeUpstream,
  startUvicorn,
} from '../harness/upstreams.js'
import { tally } from './bounded.js'
import { gatewayOn } from './http.js'
import { IN_FLIGHT, type Verdict } from './rounds.js'

const GAP_MS = 5
/** So many payments go through between two restarts. */
const BETWEEN = 40

type Start = () => Promise<Restartable>

/** Each has the program that it needs, and what starts it, given that program's path. */
const SERVERS: Record<string, [program: string, prepare: (path: string) => Start]> = {
  Node: ['node', () => startNodeUpstream],
  nginx: ['nginx', () => () => startNginx('quit')],
  'nginx, reloaded': ['nginx', () => () => startNginx('reload')],
  Go: ['go', goUpstreams],
  uvicorn: ['uvicorn', (path) => () => startUvicorn(path)],
}

export async function restarts(count: number): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  // A drain takes several times as long as a restart.
  const [drains, pauses] = [Math.ceil(count / 4), Math.ceil(count / 10)]
  for (const [name, [program, prepare]] of Object.entries(SERVERS)) {
    const measure = `Keys left unknown by ${count} graceful restarts of ${name}`
    const path = findProgram(program)
    if (!path) {
      verdicts.push({ measure, target: undefined, measured: `skipped: ${program} is not installed`, met: true })
      continue
    }
    const start = prepare(path)
    // Side by side, so that both meet the same machine.
    const [usual, kept] = await Promise.all([
      stranded(name, start, count),
      stranded(`${name}, kept connections`, start, count, { flags: ['--upstream-keep-alive'] }),
    ])
    verdicts.push({ measure, target: undefined, measured: `${usual} (${kept} with --upstream-keep-alive)`, met: true })

    const [paused, balanced] = await Promise.all([
      stranded(`${name}, in a pause`, start, pauses, { pauses: true }),
      has('nginx') ? stranded(`${name}, behind nginx`, () => behindBalancer(start), drains) : undefined,
    ])
    verdicts.push({
      measure: `The same, drained: ${drains} behind nginx, and ${pauses} in a pause of the store`,
      target: '0',
      measured: `${balanced ?? 'skipped: nginx is not installed'}, and ${paused}`,
      met: !balanced && !paused,
    })
  }
  return verdicts
}

async function stranded(
  title: string,
  start: Start,
  count: number,
  { flags = [], pauses = false }: { flags?: string[]; pauses?: boolean } = {},
): Promise<number> {
  const [upstream, store] = [await start(), (await startStore('sqlite')).url]
  const gateway = await gatewayOn(store, upstream.port, flags)
  const command = (name: string): Promise<unknown> =>
    promisify(execFile)(process.execPath, [CLI, 'store', name, '--store', store])
  const pool = new Pool(`http://127.0.0.1:${gateway.port}`)
  const calls: Promise<string>[] = []
  let [paid, inFlight] = [0, 0]
  const pay = async (): Promise<string> => {
    const request = { method: 'POST', path: '/pay', headers: { 'idempotency-key': randomUUID() }, body: '{}' }
    inFlight++
    const { statusCode, headers, body } = await pool.request(request)
    await body.dump()
    inFlight--
    if (statusCode === 201) paid++
    return `${headers['idempotency-status'] ?? statusCode}`
  }
  const startedAt = performance.now()
  let dueAt = startedAt
  // A late timer catches up, so the rate holds for as long as the machine can bear it.
  const load = setInterval(() => {
    for (; dueAt <= performance.now(); dueAt += GAP_MS) if (inFlight < IN_FLIGHT) calls.push(pay())
  }, GAP_MS)
  for (let done = 0; done < count; done++) {
    paid = 0
    await until('payments go through', () => paid >= BETWEEN)
    // Otherwise each signal would keep step with the payments.
    await sleep(2 * GAP_MS * Math.random())
    if (pauses) await command('pause')
    await upstream.restart()
    if (pauses) await command('resume')
  }
  clearInterval(load)
  const rate = Math.round((1000 * calls.length) / (performance.now() - startedAt))
  const answers = await Promise.all(calls)
  await Promise.all([pool.close(), gateway.process.kill(), upstream.stop()])
  console.log(
    `${title}, ${count} restarts at ${rate} a second: ${tally(answers)}; load average ${loadavg()[0]?.toFixed(1)}`,
  )
  return answers.filter((answer) => answer === 'unknown').length
}
