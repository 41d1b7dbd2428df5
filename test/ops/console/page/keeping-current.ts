import { once } from 'node:events'
import { createServer } from 'node:http'
import { expect, onTestFinished, test } from 'vitest'
import { StoreStoppedError } from '../../../../dist/engine/storage/store.js'
import { EXECUTED, figure, holdRequests, idle, nextRefresh, search, shop, shownKeys } from '../../../support/console.js'

const mainText = (page) => page.locator('main').innerText()
const trouble = (page) => page.locator('#trouble').innerText()

/** A console whose store does what `faults` says in place of a call. */
async function withFaults() {
  const faults = {}
  const faulty = (store, name) => (argument) => (faults[name] ? faults[name](store, argument) : store[name](argument))
  const wrap = (store) => ({ ...store, insert: faulty(store, 'insert'), list: faulty(store, 'list') })
  return { faults, ...(await shop({ wrap })) }
}

/** Something else answers on the console's port, until it is stopped. */
async function inItsPlace(port, handler) {
  const server = createServer(handler)
  await once(server.listen(port, '127.0.0.1'), 'listening')
  const stop = () => server.close().closeAllConnections()
  onTestFinished(stop)
  return { stop, asked: once(server, 'request') }
}

export function keepingCurrent() {
  test('an open list and an open key follow the store', async () => {
    const { visit, strand, settle } = await shop()
    const page = await visit()
    expect(await mainText(page)).toContain('Nothing to settle')
    await strand(2)
    await nextRefresh(page)
    expect({ keys: await shownKeys(page), unknown: await figure(page, 'unknown') }).toEqual({
      keys: ['k1', 'k2'],
      unknown: '2',
    })

    await page.getByRole('link', { name: 'k1' }).click()
    await page.getByText('Settle this key').waitFor()
    await settle('k1', EXECUTED)
    await nextRefresh(page)
    expect(await mainText(page)).toContain('Settled as executed by Luis')
  })

  test.each([
    ['is down', 'list', () => Promise.reject(new Error('ECONNREFUSED')), 'The store failed'],
    ['takes no writes', 'insert', () => Promise.reject(new Error('read-only')), 'takes no writes'],
    ['has lost writes', 'insert', () => Promise.reject(new StoreStoppedError('lost-writes', '')), 'store is stopped'],
  ])('there is no all-clear while the store %s', async (_name, call, fault, words) => {
    const { visit, faults } = await withFaults()
    const page = await visit()
    faults[call] = fault
    await nextRefresh(page)
    const text = await page.locator('body').innerText()
    expect(text).toContain(words)
    expect(text).not.toMatch(/Nothing to settle|may or may not/)
    delete faults[call]
    await nextRefresh(page)
    expect(await mainText(page)).toContain('Nothing to settle')
  })

  test('there is no all-clear when the only record is damaged', async () => {
    const { visit, strand, store } = await shop()
    await strand(1)
    const { row } = await store.get({ tenant: 'shop', key: 'k1' })
    await store.swap({ ...row, body: row.body.slice(0, -3), lifetime: row.expiresAt - row.claimedAt }, row.revision)
    const text = await mainText(await visit())
    expect(text).toContain('1 record cannot be read: k1 (shop)')
    expect(text).not.toContain('Nothing to settle')
  })

  test('figures and rows agree, though keys come and go between the count and the listing', async () => {
    const { visit, strand, settle } = await shop()
    const page = await visit()
    async function afterCount(start, change) {
      const listing = await holdRequests(page, /state=unknown/)
      const counted = page.waitForResponse(/summary/)
      await start()
      await counted
      await change()
      listing.release()
      await idle(page)
      const bars = await page.locator('.chart b').allTextContents()
      const inChart = bars.reduce((sum, count) => sum + Number(count), 0)
      return { rows: (await shownKeys(page)).length, unknown: Number(await figure(page, 'unknown')), inChart }
    }
    const searchFor = (text) => () => search(page, text)
    expect(await afterCount(searchFor('k'), () => strand(4))).toEqual({ rows: 4, unknown: 4, inChart: 4 })
    expect(await afterCount(searchFor(''), () => settle('k2', EXECUTED))).toEqual({ rows: 3, unknown: 3, inChart: 3 })
  })

  test('it says that the server has stopped, frozen or been replaced by a proxy’s page, and recovers', async () => {
    const { visit, stop, start, strand, port } = await shop()
    const page = await visit()
    await stop()
    await nextRefresh(page)
    expect(await trouble(page)).toMatch(/cannot be reached.*keeps trying.*What you see is from/)
    expect(await figure(page, 'unknown')).toBe('?')

    const proxy = await inItsPlace(port, (_req, res) => res.writeHead(502).end('<html>Bad Gateway</html>'))
    await nextRefresh(page)
    expect(await trouble(page)).toContain('A proxy answered 502')
    proxy.stop()

    await start()
    await nextRefresh(page)
    expect(await page.locator('#trouble').isVisible()).toBe(false)

    await stop()
    const frozen = await inItsPlace(port, () => {})
    await page.clock.fastForward(5000)
    await frozen.asked
    await page.clock.fastForward(3000)
    expect(await trouble(page)).toContain('slow to answer')
    expect(await mainText(page)).not.toContain('Nothing to settle')
    await page.clock.fastForward(17_000)
    await idle(page)
    expect(await trouble(page)).toContain('has not answered in 20 seconds')
    frozen.stop()

    await start()
    await strand(1)
    await nextRefresh(page)
    expect(await shownKeys(page)).toEqual(['k1'])
  })

  test('a key that is opened while the server is away appears once it is back', async () => {
    const { visit, stop, start, strand } = await shop()
    await strand(1)
    const page = await visit()
    await stop()
    await page.getByRole('link', { name: 'k1' }).click()
    await page.getByText('cannot be shown until the server answers').waitFor()
    await start()
    await nextRefresh(page)
    expect(await mainText(page)).toContain('Settle this key')
  })
}
