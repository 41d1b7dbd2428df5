import { afterAll, expect, test } from 'vitest'
import { cleanUp } from '../../../harness/processes.js'
import { startServers, startStore } from '../../../harness/stores.js'
import { createOnce, openStore } from '../../../src/index.js'
import { copyStore } from '../../../src/stores/kit/copy.js'
import { silent, unavez } from '../../support/http.js'
import { queuePayouts, startPayouts } from '../../support/payouts.js'
import { acceptLoss, opened } from '../../support/stores.js'

afterAll(cleanUp)

async function pay(url, payments) {
  const once = createOnce({ store: () => openStore(url, { logger: silent }), tenant: 'shop', logger: silent })
  await once('k', {}, () => payments.push(url)).catch(() => {})
  await once.close()
}

test('a copy that was cut short is not opened, so a key that it lacks does not pay again', async () => {
  const [{ url: from }, { url: to }, payments] = [await startStore('sqlite'), await startServers('sqlite'), []]
  const cutShort = () => {
    throw new Error('interrupted')
  }
  const target = await openStore(to, { create: true, logger: silent })
  await expect(copyStore(await opened(from), target, cutShort).finally(target.close)).rejects.toThrow('interrupted')
  await pay(from, payments)
  const { code, stderr } = await acceptLoss(to)
  await pay(to, payments)
  expect({ code, stderr, payments }).toEqual({
    code: 1,
    stderr: expect.stringMatching(/has not been finished.*store copy/),
    payments: [from],
  })
})

test('a store whose keys have moved serves again only on the word that the other store is gone', async () => {
  const [{ url }, payments] = [await startStore('sqlite'), []]
  const store = await opened(url)
  const stopped = { cause: 'moved', detail: 'its keys have been moved', at: 1, copyId: 'a copy' }
  await (await store.retire()).changeState(() => ({ stopped }))
  await expect(store.acceptLoss({ by: 'ana', reason: 'in a hurry' })).rejects.toThrow('--other-store-is-gone')
  await pay(url, payments)
  const before = payments.length
  await unavez(['store', 'accept-loss', '--store', url, '--reason', 'A rehearsal', '--other-store-is-gone'])
  await pay(url, payments)
  expect({ before, after: payments.length }).toEqual({ before: 0, after: 1 })
})

test('on a store that serves it changes nothing, and says what --restored would put in doubt', async () => {
  const { url } = await startStore('sqlite')
  const bank = await queuePayouts(url, 3)
  expect(await acceptLoss(url)).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/not stopped.*--restored.*3 unfinished operations in doubt/),
  })
  const { store, reaches } = await startPayouts(url, bank)
  await expect(store.acceptLoss({ by: 'ana', reason: 'again' })).rejects.toThrow('restored: true')
  await reaches('completed', 3)
  expect((await store.status()).accepted).toBeUndefined()
})

test('with --restored it puts the queued operations in doubt, and says how many', async () => {
  const { url } = await startStore('sqlite')
  const bank = await queuePayouts(url, 3)
  const { stdout } = await acceptLoss(url, {}, '--restored', '--json')
  await (await startPayouts(url, bank)).reaches('unknown', 3)
  expect({ ...JSON.parse(stdout), paid: bank.paid }).toMatchObject({ operationsInDoubt: 3, paid: [] })
})
