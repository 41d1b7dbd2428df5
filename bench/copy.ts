import { randomUUID } from 'node:crypto'
import { readFileSync } from 'node:fs'
import { createOnce, openStore } from '../dist/index.js'
import { CLI, Process } from '../harness/processes.js'
import { startServers, startStore } from '../harness/stores.js'
import type { Verdict } from './rounds.js'

const SAMPLE = 1000

/** `unavez store copy` from SQLite to PostgreSQL: its time and memory, and whether a sample of the keys replays. */
export async function copyOfStore(count: number): Promise<Verdict[]> {
  const [from, to] = [(await startStore('sqlite')).url, (await startServers('postgres')).url]
  const sample: string[] = []
  await inLanes(from, count, (index) => {
    const key = randomUUID()
    if (index % Math.ceil(count / SAMPLE) === 0) sample.push(key)
    return { key, value: `paid ${key}` }
  })

  const source = await openStore(from)
  await source.pause().finally(() => source.close())

  const startedAt = performance.now()
  const command = new Process(process.execPath, [CLI, 'store', 'copy', from, to])
  const megabytes: number[] = []
  const sampling = setInterval(() => {
    const kibibytes = /VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${command.child.pid}/status`, 'utf8'))?.[1]
    if (kibibytes) megabytes.push(Math.round((Number(kibibytes) * 1024) / 1e6))
  }, 200)
  command.child.on('exit', () => clearInterval(sampling))
  if ((await command.exited) !== 0) throw new Error(command.output)
  const seconds = Math.round((performance.now() - startedAt) / 1000)

  const answers = await inLanes(to, sample.length, (index) => ({ key: sample[index] as string, value: 'paid again' }))
  const quarter = Math.ceil(megabytes.length / 4)
  const peaks = [0, 1, 2, 3].map((at) => Math.max(...megabytes.slice(at * quarter, (at + 1) * quarter)))
  return [
    {
      measure: `Copying ${count.toLocaleString('en')} keys from SQLite to PostgreSQL`,
      target: 'level memory; all replay',
      measured: `${seconds} s; ${peaks.join(', ')} MB by quarter; ${answers.replayed} of ${sample.length} replay`,
      met: answers.replayed === sample.length && Math.max(...peaks) <= 1.25 * (peaks[0] as number),
    },
  ]
}

async function inLanes(
  url: string,
  count: number,
  callAt: (index: number) => { key: string; value: string },
): Promise<{ replayed: number }> {
  const store = await openStore(url)
  const runOnce = createOnce({ store, tenant: 'shop' })
  let [started, replayed] = [0, 0]
  async function lane(): Promise<void> {
    while (started < count) {
      const { key, value } = callAt(started++)
      const answer = await runOnce(key, {}, () => value)
      if (answer !== value && answer === `paid ${key}`) replayed++
    }
  }
  await Promise.all(Array.from({ length: 500 }, lane))
  await runOnce.close()
  await store.close()
  return { replayed }
}
