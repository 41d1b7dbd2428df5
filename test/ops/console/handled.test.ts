import { afterAll, expect, test } from 'vitest'
import { cleanUp, until } from '../../../harness/processes.js'
import { startStore } from '../../../harness/stores.js'
import { guarded } from '../../support/guarded.js'
import { latch, unavez } from '../../support/http.js'
import { opened } from '../../support/stores.js'

const SIGNED = { by: 'ana', reason: 'refunded' }
const K = { tenant: 'shop', key: 'k' }
afterAll(cleanUp)

test('a handled key leaves the list until its next contradiction, and stays as taken as it was', async () => {
  const { url } = await startStore('sqlite')
  const late = [latch(), latch()]
  const handler = (_operation, runs) =>
    late[runs.length - 1]?.then(() => new Response('paid', { status: 201 })) ?? new Response('', { status: 404 })
  const { send, keys, runs } = guarded({ store: await opened(url), timeout: 500 }, handler)
  const listed = async () => (await keys.list({ contradicted: true })).keys.length
  for (const _ of late) {
    void send('k')
    await until('it has timed out', async () => (await keys.get(K))?.state === 'unknown')
    await keys.resolve(K, { outcome: 'not-executed' }, { ...SIGNED, force: true })
  }
  await send('k')
  const tooSoon = await keys.markHandled(K, SIGNED)
  late[0].open()
  await until('it is listed', async () => (await listed()) === 1)

  const { stderr } = await unavez([
    'keys',
    'mark-handled',
    'k',
    '--tenant',
    'shop',
    '--store',
    url,
    '--by',
    'ana',
    '--reason',
    'refunded',
  ])
  expect({
    tooSoon: tooSoon.refusal,
    stderr,
    listed: await listed(),
    entry: (await keys.get(K)).history.at(-1),
    freeing: (await keys.free(K, SIGNED)).refusal,
    retry: (await send('k')).status,
    runs: runs.length,
  }).toEqual({
    tooSoon: 'not-contradicted',
    stderr: '',
    listed: 0,
    entry: { type: 'handled', at: expect.any(Number), ...SIGNED },
    freeing: 'contradicted',
    retry: 404,
    runs: 3,
  })
  late[1].open()
  await until('it is listed again', async () => (await listed()) === 1)
})
