import { expect, test } from 'vitest'
import {
  contradict,
  EXECUTED,
  figure,
  HOUR,
  holdRequests,
  idle,
  NOT_EXECUTED,
  nextRefresh,
  press,
  search,
  shop,
  shownKeys,
  sign,
} from '../../../support/console.js'
import { guarded } from '../../../support/guarded.js'
import { LONG } from '../../../support/long.js'

export function finding() {
  test('Esc, Back and a reload all return to the same place in the list', async () => {
    const { visit, strand, settle } = await shop()
    await strand(200)
    const page = await visit()
    for (const _page of [2, 3]) await press(page, 'Show more').then(() => idle(page))
    const place = async () => ({
      rows: (await shownKeys(page)).length,
      focus: await page.evaluate('document.activeElement.textContent'),
      top: Math.round(await page.evaluate('document.activeElement.getBoundingClientRect().top')),
    })
    await page.getByRole('link', { name: 'k73', exact: true }).focus()
    const before = await place()
    expect(before).toMatchObject({ rows: 150, focus: 'k73' })
    await nextRefresh(page)
    expect(await place()).toEqual(before)

    async function openAndReturn(goBack) {
      await page.keyboard.press('Enter')
      await page.getByText('Settle this key').waitFor()
      await goBack()
      await page.getByText('150 shown').waitFor()
      return place()
    }
    const pressEsc = () => page.keyboard.press('Escape')
    expect(await openAndReturn(pressEsc)).toEqual(before)
    expect(await openAndReturn(() => page.goBack())).toEqual(before)
    expect(await openAndReturn(() => page.reload().then(pressEsc))).toEqual(before)
    expect(await openAndReturn(() => settle('k73', EXECUTED).then(pressEsc))).toEqual({ ...before, focus: 'k74' })
  })

  test('Esc returns to the list that the key was opened from, and not to an earlier search', async () => {
    const { visit, strand } = await shop()
    await strand(3)
    const page = await visit()
    await search(page, 'k2')
    await page.getByText('1 shown').waitFor()
    await page.getByRole('link', { name: 'unavez console' }).click()
    await page.getByRole('link', { name: 'k3' }).click()
    await page.getByText('Settle this key').waitFor()
    await page.keyboard.press('Escape')
    await page.getByText(/\d shown/).waitFor()
    expect(await shownKeys(page)).toEqual(['k1', 'k2', 'k3'])
  })

  test('an exact match comes first, in any state, and does not wait for the rest of the search', async () => {
    const { visit, strand, pay } = await shop()
    await strand(60, 'near-1042')
    await pay('wanted', { order: '1042', status: 201 })
    const page = await visit()
    for (const text of ['order=1042', 'order 1042', ' Order = 1042 ']) {
      await search(page, text)
      await idle(page)
      expect({ text, keys: await shownKeys(page) }).toEqual({ text, keys: ['wanted'] })
    }
    const scan = await holdRequests(page, /search=1042/)
    await search(page, '1042')
    await page.getByText('1 shown, and still searching').waitFor()
    scan.release()
    await page.getByText('51 shown').waitFor()
    expect(await page.locator('tbody tr').first().innerText()).toMatch(/wanted[\s\S]*exact match[\s\S]*completed/)
  })

  test('an exact match is found though the first pages are empty, as they are until the index is whole', async () => {
    const { visit, pay, clock } = await shop()
    await pay('wanted', { order: '1042', status: 201 })
    const page = await visit()
    await page.route(/exact=/, (route) => {
      const url = new URL(route.request().url())
      const read = Number(url.searchParams.get('after'))
      url.searchParams.delete('after')
      const empty = { now: new Date(clock.now), keys: [], unreadable: [], next: `${read + 1}` }
      return read < 3 ? route.fulfill({ json: empty }) : route.continue({ url: url.href })
    })
    await search(page, '1042')
    await idle(page)
    expect(await shownKeys(page)).toEqual(['wanted'])
  })

  test('a possible double payment stands out, and can be listed', async () => {
    const service = await shop()
    await service.pay('fine', { status: 201 })
    await contradict(service, 'twice')
    const page = await service.visit('state=completed')
    const look = (key) =>
      page.locator('tbody tr', { hasText: key }).evaluate((row) => ({
        badge: row.querySelector('.badge').textContent,
        isGreen: row.querySelector('.completed') !== null,
      }))
    expect({ fine: await look('fine'), twice: await look('twice'), count: await figure(page, 'contradicted') }).toEqual(
      {
        fine: { badge: 'completed', isGreen: true },
        twice: { badge: 'contradicted', isGreen: false },
        count: '1',
      },
    )
    await page.getByRole('link', { name: 'Show the contradicted keys' }).click()
    await page.getByText('1 shown').waitFor()
    await page.getByRole('link', { name: 'twice' }).click()
    await page.getByText('This may have been paid twice.').waitFor()

    await press(page, 'Mark as handled…')
    await sign(page, 'Refunded')
    await page.getByRole('dialog').getByRole('button', { name: 'Mark as handled' }).click()
    await page.getByText('Contradiction handled by Ana').waitFor()
    expect(await page.getByText('This may have been paid twice.').count()).toBe(0)
    await page.locator('#back').click()
    await expect.poll(() => figure(page, 'contradicted')).toBe('0')
  })

  test('a key that was freed and failed again is as old as its first request', async () => {
    const { visit, strand, settle, clock } = await shop()
    await strand(1)
    clock.now += 3 * HOUR
    await settle('k1', NOT_EXECUTED)
    await strand(1)
    const page = await visit()
    expect(await page.locator('td.age').innerText()).toBe('3 h 0 min')
    await page.getByRole('link', { name: 'k1' }).click()
    await page.getByText('Claimed again').waitFor()
    expect(await page.locator('.timeline b').first().innerText()).toBe('First request')
  })

  test('a key is found by what people paste, and a miss says how far the search reached', LONG, async () => {
    const { visit, pay, store, info } = await shop()
    const uuid = crypto.randomUUID()
    await pay('pay-1042', { order: '1042', status: 201, path: '/orders/77881/pay' })
    await pay(uuid, { order: 'other', status: 201 })
    await pay('held', { status: 503, path: '/orders/55110/pay' })
    const charge = ({ step }) => step('charge', () => 'txn_5F0c', { reference: String }).then(Response.json)
    await guarded({ store, resumable: true }, charge).send('stepped')
    const stepId = (await info('stepped')).steps[0].id
    const page = await visit()
    const wanted = {
      '#1042': 'pay-1042',
      'order #1042': 'pay-1042',
      '"pay-1042"': 'pay-1042',
      'PAY-1042': 'pay-1042',
      [uuid.toUpperCase()]: uuid,
      [uuid.replaceAll('-', '')]: uuid,
      [(await info(uuid)).operationId.replaceAll('-', '').toUpperCase()]: uuid,
      [stepId.replaceAll('-', '')]: 'stepped',
      txn_5f0c: 'stepped',
      '/orders/55110': 'held',
    }
    const found = {}
    for (const text of Object.keys(wanted)) {
      await search(page, text)
      await idle(page)
      found[text] = (await shownKeys(page)).join()
    }
    expect(found).toEqual(wanted)

    await press(page, 'Filter')
    await page.getByLabel('Tenant').fill('bank')
    await search(page, '77881')
    await page.getByText(/A filter is on: tenant bank\..*paths only among the unknown keys/).waitFor()
    await page.getByRole('link', { name: 'Search all keys' }).click()
    await page.getByText('1 shown').waitFor()
    expect(await shownKeys(page)).toEqual(['pay-1042'])
  })

  test('the key of that very name comes before all that have it as a label', LONG, async () => {
    const { visit, strand, pay } = await shop()
    await strand(130, 'k', { order: '100' })
    await pay('100', { order: 'other', status: 201 })
    expect((await shownKeys(await visit('search=100')))[0]).toBe('100')
  })

  test('finished keys come newest first, and a list that cannot be sure of that says so', LONG, async () => {
    const { visit, pay } = await shop()
    const names = Array.from({ length: 1001 }, () => crypto.randomUUID())
    for (const name of names.slice(0, 120)) await pay(name, { status: 201 })
    const page = await visit('state=completed')
    expect(await shownKeys(page)).toEqual(names.slice(70, 120).toReversed())
    expect(await page.getByText('may have newer keys').count()).toBe(0)
    for (const name of names.slice(120)) await pay(name)
    await nextRefresh(page)
    await page.getByText('may have newer keys').waitFor()
  })

  test('a key shows the method and path of its request', async () => {
    const { visit, pay } = await shop()
    await pay('k', { status: 503, path: '/orders/42/pay?card=4111' })
    const page = await visit()
    expect(await page.locator('td.happened small').innerText()).toBe('POST /orders/42/pay')
    await page.getByRole('link', { name: 'k', exact: true }).click()
    await page.locator('dd', { hasText: /^POST \/orders\/42\/pay$/ }).waitFor()
  })
}
