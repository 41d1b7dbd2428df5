/** The commands and the admin API, on a SQLite store of 20,000 keys. */
import assert from 'node:assert/strict'
import { execFile } from 'node:child_process'
import { randomUUID } from 'node:crypto'
import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { promisify } from 'node:util'
import { request } from 'undici'
import { createOnce, openStore } from '../../dist/index.js'
import { CLI, Process, scratchFolder } from '../../harness/processes.js'
import { startStore } from '../../harness/stores.js'
import { TENANT } from '../payment.js'
import { sample } from '../rounds.js'
import { calling, compare, type Row, type Section, type Trial } from './table.js'

const KEYS = 20_000
const UNKNOWN = KEYS / 2
const LAST = `order-${KEYS - 1}`
const quiet = { info() {}, warn() {}, error() {} }

/** The first half of its keys are unknown, and the rest completed. */
async function filledStore(): Promise<{ url: string; ids: string[] }> {
  const { url } = await startStore('sqlite')
  const store = await openStore(url)
  const once = createOnce({ store, tenant: TENANT, logger: quiet })
  const ids: string[] = []
  let count = 0
  await sample(500, { count: KEYS }, async () => {
    const at = count++
    const pay = async ({ id }: { id: string }): Promise<string> =>
      at < UNKNOWN ? Promise.reject(new Error('No answer')) : `paid ${ids.push(id)}`
    await once(`order-${at}`, {}, pay, { labels: { invoice: `invoice-${at}` } }).catch(() => {})
  })
  await once.close()
  await store.close()
  return { url, ids }
}

function fileWith(lines: readonly string[]): string {
  const file = join(scratchFolder(), 'file.csv')
  writeFileSync(file, lines.join('\n'))
  return file
}

/** The output must have `expected` so many times. */
const running = (args: () => string[], expected: string, times = 1): Trial =>
  calling(async () => {
    const { stdout } = await promisify(execFile)(process.execPath, args(), { maxBuffer: 2 ** 28 })
    assert.ok(stdout.split(expected).length > times, `${args().join(' ')} printed ${stdout.slice(0, 500)}`)
  })

export const commands: Section = async (roundMs) => {
  const { url, ids } = await filledStore()
  const command = (words: string, expected: string, times?: number, more = (): string[] => []): Trial =>
    running(() => [CLI, ...words.split(' '), ...more(), '--store', url], expected, times)
  const node = running(() => ['--print', '"started"'], 'started')
  const dump = `for (const row of require('better-sqlite3')(process.argv[1]).prepare('select * from unavez_keys').iterate())
    console.log(JSON.stringify({ ...row, key: String(row.key), body: String(row.body) }))`
  const rowsPrinted = running(() => ['--eval', dump, url.slice('sqlite:'.length)], '"key"', KEYS)
  let settled = 0
  const next = (): string => `order-${settled++}`
  const verdicts = (): string[] => [
    fileWith(['key,outcome', ...Array.from({ length: 1000 }, () => `${next()},not-executed`)]),
  ]
  const resolve = `keys resolve --tenant ${TENANT} --reason benchmark --force`
  const statement = (): string[] => [fileWith(['id,type', ...ids.map((id) => `${id},paid`)])]

  const single = {
    '`unavez --version`': running(() => [CLI, '--version'], '.'),
    '`keys list`': command('keys list', 'order-', 100),
    '`keys show`': command(`keys show ${LAST}`, 'completed'),
    '`keys resolve`': command(`${resolve} --not-executed`, 'Settled', 1, () => [next()]),
    '`report`': command('report --json', '{'),
  }
  const whole = {
    '`keys list --json`, 20,000 keys': command('keys list --json', '"order-', KEYS),
    '`keys list --search`, 20,000 keys': command(`keys list --search ${LAST}`, LAST),
    '`keys resolve`, 1,000 from a file': command(`${resolve} --yes --json --from-csv`, '"done"', 1000, verdicts),
    '`reconcile`, 10,000 lines': command(
      'reconcile --match id --paid type=paid --json',
      '"agrees"',
      ids.length,
      statement,
    ),
  }
  await compare(
    [
      ...Object.entries(single).map(([name, trial]): Row => [name, trial, 'starting Node', node]),
      ...Object.entries(whole).map(
        ([name, trial]): Row => [name, trial, 'a script that prints every row', rowsPrinted],
      ),
    ],
    roundMs,
    { crowds: [1], warmUpMs: 0 },
  )
}

export const admin: Section = async (roundMs) => {
  const { url } = await filledStore()
  const token = randomUUID()
  const env = { UNAVEZ_ADMIN_TOKEN: token }
  const server = new Process(process.execPath, [CLI, 'console', '--store', url, '--port', '0'], { env })
  const origin = await server.printed(/http:\/\/127.0.0.1:\d+/)
  const headers = { authorization: `Bearer ${token}`, 'content-type': 'application/json' }
  const asking = (path: string, expected: string, body?: () => object): Trial =>
    calling(async () => {
      const sent = body ? ({ method: 'POST', body: JSON.stringify(body()) } as const) : {}
      const answer = await request(origin + path, { headers, ...sent })
      const text = await answer.body.text()
      assert.ok(answer.statusCode === 200 && text.includes(expected), `${path} gave ${text.slice(0, 500)}`)
    })
  let settled = 0
  const verdict = { tenant: TENANT, by: 'bench', reason: 'benchmark', outcome: 'executed', value: '1' }
  const one = asking(`/api/key?tenant=${TENANT}&key=${LAST}`, 'completed')
  await compare(
    [
      ['Admin API, one key', one, '`/healthz`', asking('/healthz', '')],
      ['Admin API, 100 unknown keys', asking('/api/keys?state=unknown&limit=100', 'order-'), 'one key', one],
      ['Admin API, by a label', asking(`/api/keys?label=invoice=invoice-${KEYS - 1}`, LAST), 'one key', one],
      ['Admin API, the summary', asking('/api/summary', '"unknown":'), 'one key', one],
      ['Admin API, metrics', asking('/metrics', 'unavez_unknown_keys'), 'one key', one],
      [
        'Admin API, a verdict',
        asking('/api/resolve', 'completed', () => ({ ...verdict, key: `order-${settled++}` })),
        'one key',
        one,
      ],
    ],
    roundMs,
  )
}
