import { writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { afterAll, expect, test } from 'vitest'
import { cleanUp, scratchFolder, until } from '../../../harness/processes.js'
import { startStore } from '../../../harness/stores.js'
import { readVerdicts } from '../../../src/ops/commands/keys-file.js'
import { unavez } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'
import { shop } from '../../support/shop-orders.js'
import { opened } from '../../support/stores.js'

afterAll(cleanUp)

async function storeAndCommand() {
  const { url } = await startStore('sqlite')
  const command = (...args) => unavez(['keys', ...args, '--store', url, '--tenant', 'shop'])
  return { store: await opened(url), command }
}

function fileOf(text) {
  const file = join(scratchFolder(), 'verdicts.csv')
  writeFileSync(file, text)
  return file
}

test('cancel needs one of --undo and --no-undo, and list takes a version', async () => {
  const { store, command } = await storeAndCommand()
  const { checkout, effects, reaches, info } = shop({ once: { store, sweepInterval: 100 } })
  for (const key of ['k', 'by-hand']) await settled(checkout(key, {}))
  await checkout.signal('by-hand', 'dispute', 'opened')
  const cancel = (key, ...flags) => command('cancel', key, '--reason', 'Sold out', ...flags)
  const [neither, both, dry, listed] = await Promise.all([
    cancel('k'),
    cancel('k', '--undo', '--no-undo'),
    cancel('k', '--no-undo', '--dry-run'),
    command('list', '--state', 'waiting', '--definition', 'checkout', '--version', '1'),
  ])
  expect([neither.stderr, both.stderr, dry.stdout, listed.stdout, (await info()).state]).toEqual([
    expect.stringContaining('Choose --undo'),
    expect.stringContaining('cannot be used with'),
    expect.stringContaining('Nothing was changed'),
    expect.stringMatching(/waiting +shop +k +checkout v1/),
    'waiting',
  ])
  const [undone, closed] = await Promise.all([cancel('k', '--undo'), cancel('by-hand', '--no-undo')])
  await reaches('cancelled')
  expect([undone.stdout, closed.stdout, effects.slice(4)]).toEqual([
    expect.stringContaining('undoes the finished steps'),
    expect.stringContaining('Nothing was undone. The signal "dispute" was overtaken by a cancel'),
    ['refund', 'release reserve_1'],
  ])
})

test('--new-id gives a new id to one key, to many, and to the rows of a file', async () => {
  const { store, command } = await storeAndCommand()
  const { once, info } = onceWith({ store, timeout: 500, grace: 1 })
  const names = ['one', 'many', 'flag', 'column', 'same']
  for (const name of names) await settled(once(name, {}, failing(), { labels: { name } }))
  const before = await Promise.all(names.map((name) => info(name)))
  await until('the grace period has ended', () => Date.now() > before.at(-1).attempt.graceEndsAt)
  const resolve = (...flags) => command('resolve', '--reason', 'The bank kept its 500', '--yes', ...flags)
  const outputs = await Promise.all([
    resolve('one', '--not-executed', '--new-id'),
    resolve('--label', 'name=many', '--not-executed', '--new-id'),
    resolve('--from-csv', fileOf('key,outcome\nflag,not-executed\n'), '--new-id'),
    resolve('--from-csv', fileOf('key,outcome,New ID\ncolumn,not-executed,TRUE\nsame,not-executed,\n')),
  ])
  for (const { stdout } of outputs) expect(stdout).toContain('with a new id')
  const ids = await Promise.all(names.map((name) => once(name, {}, ({ id }) => id)))
  expect(ids.map((id, at) => id === before[at].operationId)).toEqual([false, false, false, false, true])
})

test('a newId cell that cannot be meant stops its file', async () => {
  const file = fileOf('key,outcome,body,newId\na,not-executed,,maybe\nb,executed,1,yes\n')
  await expect(async () => readVerdicts(file, 'shop')).rejects.toThrow(/line 2: .*yes or no.*line 3: .*new id/s)
})
