import { expect, test } from 'vitest'
import { checkout } from '../../../support/checkout.js'
import {
  EXECUTED,
  figure,
  HOUR,
  idle,
  nextRefresh,
  PHONE,
  press,
  shop,
  shownKeys,
  sign,
} from '../../../support/console.js'
import { guarded } from '../../../support/guarded.js'
import { LONG } from '../../../support/long.js'

const groups = (page) => page.locator('dialog summary').allInnerTexts()
const unknownIn = async (keys) => (await keys.list({ state: 'unknown', limit: 1000 })).keys.map(({ key }) => key)

async function previewNotExecuted(page) {
  await press(page, 'Not executed…')
  await sign(page, 'The upstream was down')
  await press(page, 'Preview')
  await page.getByText('Nothing has been changed yet').waitFor()
}

async function selectAllMatching(page) {
  await page.getByLabel('Select all shown').check()
  await press(page, 'Select all that match')
}

/** A key that is released now, and whose retry leaves it unknown. */
async function refusedOnce(store, key) {
  const { send } = guarded({ store }, (_operation, runs) => new Response('', { status: runs.length === 1 ? 429 : 503 }))
  await send(key)
  return { retry: () => send(key) }
}

/** 250 keys past their grace period, previewed, with the second batch held on its way. */
async function midWay() {
  const service = await shop()
  await service.strand(250)
  service.clock.now += HOUR
  const page = await service.visit('state=paused')
  await page.getByRole('link', { name: 'Show the unknown keys' }).click()
  await selectAllMatching(page)
  await previewNotExecuted(page)
  let batches = 0
  const second = new Promise((resolve) =>
    page.route(/resolve-many/, (route) => (++batches === 2 ? resolve(route) : route.continue())),
  )
  await press(page, 'Free 250 keys')
  return { ...service, page, second: await second }
}

export function many() {
  test('a selection is previewed, and each key then has its own result', async () => {
    const { visit, strand, store, clock, keys, settle, pay } = await shop()
    await strand(4)
    await checkout({ store }).buy('stepped', 'charge')
    const page = await visit()
    await page.getByLabel('Select all shown').check()
    await page.getByRole('link', { name: 'k4' }).press('x')
    await page.keyboard.press('Enter')
    await page.getByText('Settle this key').waitFor()
    await page.keyboard.press('Escape')
    await press(page, /^Executed…/)
    await sign(page, 'The bank’s file has them')
    await page.getByLabel('Response body').fill('{"paid":true}')
    await page.getByRole('button', { name: 'Preview' }).dblclick()
    await page.getByText('Nothing has been changed yet').waitFor()
    expect({ groups: await groups(page), unknown: (await unknownIn(keys)).length }).toEqual({
      groups: ['3 keys will be settled.', expect.stringMatching(/^1 key will be left: a step is in doubt/)],
      unknown: 5,
    })

    clock.now += HOUR
    await settle('k2', { outcome: 'not-executed' })
    await press(page, 'Settle 3 keys')
    await page.getByText('2 of 4 keys settled as executed').waitFor()
    await page
      .locator('details', { hasText: 'left: freed by Luis, as not executed (The bank says so)' })
      .getByText('k2')
      .waitFor()
    expect({ retry: (await pay('k1')).json, unknown: await unknownIn(keys) }).toEqual({
      retry: { paid: true },
      unknown: ['k4', 'stepped'],
    })
  })

  test('all that match a cause, a route, a tenant and a time are settled, and no other', async () => {
    const { visit, strand, pay, clock, keys, store } = await shop()
    const minute = async (page, time) =>
      page.evaluate((ms) => new Date(ms - new Date(ms).getTimezoneOffset() * 60_000).toISOString().slice(0, 16), time)
    await pay('before', { status: 503 })
    clock.now += HOUR
    const outage = clock.now
    await pay('other-cause', { status: 500 })
    await pay('other-route', { status: 503, path: '/refund' })
    await pay('other-tenant', { status: 503, tenant: 'bar' })
    await strand(120)
    const { retry } = await refusedOnce(store, 'retried')
    clock.now += HOUR
    await retry()
    await pay('after', { status: 503 })
    clock.now += HOUR

    const page = await visit()
    await press(page, 'Filter')
    const filter = page.getByRole('search')
    await filter.getByLabel('Cause').selectOption('Answered 503')
    await filter.getByLabel('Route').fill('POST /pay')
    await filter.getByLabel('Tenant').fill('shop')
    await filter.getByLabel('First request from').fill(await minute(page, outage - HOUR / 2))
    await filter.getByLabel('Until').fill(await minute(page, outage + HOUR / 2))
    await page.keyboard.press('Enter')
    await idle(page)
    await page.reload()
    await selectAllMatching(page)
    await previewNotExecuted(page)
    await press(page, 'Free 120 keys')
    await page.getByText('120 of 121 keys settled as not executed').waitFor()
    expect((await unknownIn(keys)).sort()).toEqual([
      'after',
      'before',
      'other-cause',
      'other-route',
      'other-tenant',
      'retried',
    ])
  })

  test('keys in their grace period are freed only by force, and a key that came later is left', async () => {
    const { visit, strand, clock, keys, info } = await shop()
    await strand(1, 'old')
    clock.now += HOUR
    await strand(2, 'new')
    const page = await visit()
    await page.getByLabel('Select all shown').check()
    await strand(1, 'later')
    await nextRefresh(page)
    await previewNotExecuted(page)
    await page.getByRole('button', { name: 'Free 1 key' }).waitFor()
    expect((await groups(page))[1]).toMatch(/^2 keys will be left: the grace period.*Ask the provider again/)
    await page.getByLabel('Force those').check()
    expect(await groups(page)).toEqual([
      '1 key will be settled.',
      expect.stringMatching(/^2 keys will be settled by force/),
    ])
    await press(page, 'Free 3 keys')
    await page.getByText('3 of 3 keys settled').waitFor()
    const wasForced = async (key) => (await info(key)).history.at(-1).forced
    expect({ old: await wasForced('old1'), new: await wasForced('new1'), unknown: await unknownIn(keys) }).toEqual({
      old: false,
      new: true,
      unknown: ['later1'],
    })
  })

  test('it shows its progress, can be stopped, and goes on from there', async () => {
    const { page, second, keys } = await midWay()
    await page.getByText('Sent 100 of 250').waitFor()
    await press(page, 'Stop')
    await second.continue()
    await page.getByText('200 of 250 keys settled').waitFor()
    expect((await unknownIn(keys)).length).toBe(50)
    await press(page, 'Send the other 50')
    await page.getByText('250 of 250 keys settled').waitFor()
  })

  test('a batch whose answer is lost is in doubt, and can be sent again', async () => {
    const { page, second } = await midWay()
    await second.fetch()
    await second.abort()
    await page.getByText('100 of 250 keys settled').waitFor()
    expect((await groups(page))[1]).toMatch(/^100 keys may or may not have been settled/)
    await press(page, 'Send the other 150')
    await page.getByText('250 of 250 keys settled').waitFor()
    expect(await groups(page)).toEqual(['150 keys settled.', '100 keys had this verdict already.'])
  })

  test('Back stops it, and says how far it came', async () => {
    const { page, second } = await midWay()
    await page.goBack()
    await page.getByRole('dialog').waitFor({ state: 'detached' })
    await second.continue()
    await page.locator('#notices').getByText('200 of 250 keys settled as not executed. It was stopped').waitFor()
  })

  test('a preview shows the response, and goes back to its fields', LONG, async () => {
    const { visit, strand, pay } = await shop()
    await strand(2)
    const page = await visit('', { viewport: { ...PHONE, height: 480 } })
    await page.getByLabel('Select all shown').check()
    await press(page, /^Executed…/)
    await sign(page, 'The bank’s file has them')
    await page.getByLabel('Response body').fill('{"piad":true}')
    await press(page, 'Preview')
    expect(await page.getByLabel('What retries will get').innerText()).toMatch(/^201\n.*json\n\n\{"piad":true\}$/)
    expect(await page.locator('dialog pre').evaluate((pre) => pre.scrollHeight - pre.clientHeight)).toBe(0)
    await press(page, 'Back')
    expect(await page.getByLabel('Reason').inputValue()).toBe('The bank’s file has them')
    await page.getByLabel('Response body').fill('{"paid":true}')
    await press(page, 'Preview')
    await press(page, 'Settle 2 keys')
    await page.getByText('2 of 2 keys settled').waitFor()
    expect((await pay('k1')).json).toEqual({ paid: true })
  })

  test('one key can be unticked from all that match', LONG, async () => {
    const { visit, strand, clock, keys } = await shop()
    await strand(600)
    clock.now += HOUR
    const page = await visit()
    await selectAllMatching(page)
    await page.getByText('600 keys').waitFor()
    await page.getByLabel('Select k7', { exact: true }).uncheck()
    await nextRefresh(page)
    await previewNotExecuted(page)
    await press(page, 'Free 599 keys')
    await page.getByText('599 of 599 keys settled').waitFor()
    expect(await unknownIn(keys)).toEqual(['k7'])
  })

  test(
    'a period that is half typed, or ends before it starts, is an error at its field, and lists no key',
    LONG,
    async () => {
      const { visit, strand } = await shop()
      await strand(3)
      const page = await visit()
      await page.getByLabel('Select all shown').check()
      await press(page, 'Filter')
      const seen = async () => {
        await nextRefresh(page)
        return {
          problems: (await page.getByRole('alert').allInnerTexts()).join(),
          field: await page.locator('label:has([aria-invalid=true])').allInnerTexts(),
          keys: (await shownKeys(page)).length,
          offers: await page.getByRole('button', { name: 'Not executed…' }).count(),
          unknown: await figure(page, 'unknown'),
        }
      }
      const refused = (field, words) => ({
        problems: expect.stringMatching(words),
        field: [field],
        keys: 0,
        offers: 0,
        unknown: '3',
      })
      const listed = { problems: '', field: [], keys: 3, offers: 0, unknown: '3' }
      async function typeWithNoAm() {
        await page.getByLabel('First request from').click({ position: { x: 16, y: 16 } })
        await page.keyboard.type('010220200130')
      }
      await typeWithNoAm()
      expect(await seen()).toEqual(refused('First request from', /AM or PM/))
      await press(page, 'Clear filter')
      await press(page, 'Filter')
      expect(await seen()).toEqual(listed)

      await page.getByLabel('First request from').fill('2020-01-02T13:30')
      await page.getByLabel('Until').fill('2020-01-02T01:45')
      await page.keyboard.press('Enter')
      expect(await seen()).toEqual(refused('Until', /^Give a time after the start.$/))
      await page.goto(`${page.url().split('#')[0]}#since=2020-01-02T13:30Z&until=2020-01-02T01:45Z`)
      await page.reload()
      expect(await seen()).toEqual(refused('Until', /^Give a time after the start.$/))
      await page.getByLabel('Until').fill('2999-01-02T01:45')
      await page.keyboard.press('Enter')
      expect(await seen()).toEqual(listed)
    },
  )

  test.each(['unknown', 'all'])(
    'among the %s keys, the keyboard reaches the buttons, and goes on after the settled rows',
    LONG,
    async (state) => {
      const { visit, strand, clock } = await shop()
      await strand(130)
      clock.now += HOUR
      const page = await visit(`state=${state}`)
      for (const _page of [2, 3]) await press(page, 'Show more').then(() => idle(page))
      const next = (await shownKeys(page))[122]
      await page.locator('tbody a').nth(119).focus()
      for (const key of ['x', 'j', 'x', 'j', 'x', 's', 'Tab', 'Enter']) await page.keyboard.press(key)
      await sign(page, 'No trace')
      await page.keyboard.press('Enter')
      await page.getByRole('button', { name: 'Free 3 keys' }).press('Enter')
      await page.getByText('3 of 3 keys settled').waitFor()
      await page.keyboard.press('Escape')
      await idle(page)
      await page.keyboard.press('j')
      expect(await page.evaluate('document.activeElement.textContent')).toBe(next)
    },
  )

  test('a key that somebody else has settled leaves the selection', async () => {
    const { visit, strand, settle } = await shop()
    await strand(2)
    const page = await visit()
    await page.getByLabel('Select all shown').check()
    await settle('k1', EXECUTED)
    await nextRefresh(page)
    const selected = await page.getByRole('region', { name: 'Selection' }).getByRole('status').innerText()
    expect({ keys: await shownKeys(page), selected }).toEqual({ keys: ['k2'], selected: '1 key' })
  })
}
