import { fork } from 'node:child_process'
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { CLI, cleanUp, freePort } from '../harness/processes.js'
import { type StoreKind, startStore } from '../harness/stores.js'
import type { Payments } from './bystander.js'
import { ADMIN_TOKEN, HEAVY_LOADS, type HeavyLoad, open } from './heavy-loads.js'
import { type Listening, listening } from './http.js'
import type { Verdict } from './rounds.js'

/** Beside each heavy load, on a new process with default settings: another tenant's payments, and the peak of memory. */
export async function bounded(times: number, only: readonly string[] | undefined): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const name of only ?? Object.keys(HEAVY_LOADS)) {
    const load = HEAVY_LOADS[name]
    if (!load) throw new Error(`There is no load ${name}. There are: ${Object.keys(HEAVY_LOADS).join(', ')}`)
    for (const store of load.stores ?? (['sqlite'] as const)) {
      for (const form of load.gatewayOnly ? (['gateway'] as const) : (['gateway', 'library'] as const)) {
        const verdict = await beside(load, load.count * times, form, store)
        console.log(`${verdict.measure}: ${verdict.measured}`)
        verdicts.push(verdict)
        for (const socket of open) socket.destroy()
        cleanUp()
      }
    }
  }
  return verdicts
}

async function beside(load: HeavyLoad, count: number, form: 'gateway' | 'library', store: StoreKind): Promise<Verdict> {
  const { url: storeUrl } = await startStore(store)
  const adminPort = await freePort()
  const profile = load.profile ?? 'ietf'
  const server = await (form === 'library' ? largeServer(storeUrl, profile) : gatewayOn(storeUrl, profile, adminPort))
  const target = { port: server.port, adminPort, storeUrl }
  await load.prepare?.(target, count)

  const bystander = fork(join(import.meta.dirname, 'bystander.ts'), [`${server.port}`])
  await once(bystander, 'message')
  const statuses = await load.run(target, count)
  bystander.send('stop')
  const [{ made, failed, slowestMs }] = (await once(bystander, 'message')) as [Payments]
  bystander.disconnect()

  const megabytes = peakMegabytes(server)
  return {
    measure: `${load.title.replace(/\bN\b/, count.toLocaleString('en'))} (${form}, ${store})`,
    target: 'all paid, ≤ 1 s, ≤ 600 MB',
    measured: `${made - failed} of ${made} paid, ${Math.round(slowestMs)} ms, ${megabytes} MB; the load got ${tally(statuses)}`,
    met: failed === 0 && slowestMs <= 1000 && megabytes <= 600,
  }
}

export function largeServer(...args: string[]): Promise<Listening> {
  return listening('--import', 'tsx', 'bench/large-server.ts', ...args)
}

async function gatewayOn(storeUrl: string, profile: string, adminPort: number): Promise<Listening> {
  process.env.UNAVEZ_ADMIN_TOKEN = ADMIN_TOKEN
  const upstream = `http://127.0.0.1:${(await largeServer()).port}`
  const flags = {
    upstream,
    tenant: 'api-key:Authorization',
    store: storeUrl,
    profile,
    port: 0,
    'admin-port': adminPort,
  }
  return listening(CLI, 'gateway', ...Object.entries(flags).map(([name, value]) => `--${name}=${value}`))
}

/** Linux keeps the high-water mark of a process's resident memory. */
function peakMegabytes({ process }: Listening): number {
  const kibibytes = /VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${process.child.pid}/status`, 'utf8'))?.[1]
  return Math.round((Number(kibibytes) * 1024) / 1e6)
}

export function tally(statuses: readonly string[]): string {
  const counts = new Map<string, number>()
  for (const status of statuses) counts.set(status, (counts.get(status) ?? 0) + 1)
  return Array.from(counts, ([status, count]) => `${count} × ${status}`).join(', ')
}
