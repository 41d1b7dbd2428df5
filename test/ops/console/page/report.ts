import { expect, test } from 'vitest'
import { idle, nextRefresh, press, search, shop } from '../../../support/console.js'
import { LONG } from '../../../support/long.js'

async function cells(page, table) {
  const rows = await page.getByRole('table', { name: table }).locator('tbody tr').all()
  return Promise.all(rows.map((row) => row.locator('td').allInnerTexts()))
}

export function report() {
  test('it shows who sends no key, a bad one or a reused one, and what ran twice', async () => {
    const { visit, pay, guard, stop } = await shop({ guard: { mode: 'observe' } })
    const page = await visit()
    await page.getByRole('link', { name: 'Roll-out' }).click()
    await page.getByText('Nothing was counted').waitFor()

    const markup = '<img/src=x>'
    await pay('twice', { status: 201 })
    await pay('twice')
    await pay('reused', { order: 'A' })
    await pay('reused', { order: 'B' })
    for (const key of [undefined, undefined, 'x'.repeat(300)]) await pay(key, { tenant: markup, path: '/refund' })
    await pay('good', { tenant: 'careful' })
    await guard.close()
    await nextRefresh(page)

    const byCaller = async () => {
      const rows = await cells(page, 'By tenant and route')
      const named = rows.map(([who, requests, ranTwice, noKey, badKey, reusedKey]) => [
        who,
        { requests, ranTwice, noKey, badKey, reusedKey },
      ])
      return Object.fromEntries(named)
    }
    const none = { ranTwice: '0', noKey: '0', badKey: '0', reusedKey: '0' }
    expect(await byCaller()).toEqual({
      'shop\nPOST /pay': { ...none, requests: '4', ranTwice: '1', reusedKey: '1' },
      [`${markup}\nPOST /refund`]: { ...none, requests: '3', noKey: '2', badKey: '1' },
      'careful\nPOST /pay': { ...none, requests: '1' },
    })
    const keys = await cells(page, 'Keys that ran twice')
    expect(Object.fromEntries(keys.map(([key, , fault]) => [key, fault]))).toEqual({
      twice: 'ran twice',
      reused: 'reused key',
    })

    await page.getByRole('link', { name: 'twice' }).click()
    await page.getByText('Stored response').waitFor()
    await page.goBack()
    await page.getByRole('heading', { name: 'Roll-out report' }).waitFor()
    await search(page, 'careful')
    await idle(page)
    expect(await page.locator('main').innerText()).toContain('None had a fault')
    await stop()
    await nextRefresh(page)
    expect(await page.locator('main').innerText()).not.toContain('None had a fault')
  })

  test('“ran twice” leads to that very request of that tenant, with each of its runs', LONG, async () => {
    const { visit, pay, guard } = await shop({ guard: { mode: 'observe', namespace: 'eu', name: 'europe' } })
    await pay('k', { order: 'B-1', status: 201, tenant: 'bank' })
    for (const order of ['A-1', 'A-2', 'A-3', 'A-3', 'A-4']) await pay('k', { order, status: 201 })
    await guard.close()
    const page = await visit('view=report')
    const faults = (await cells(page, 'Keys that ran twice')).map(([, , fault, times]) => [fault, times])
    expect(Object.fromEntries(faults)).toEqual({ 'ran twice': '2', 'reused key': '5' })
    const follow = (fault) =>
      page
        .locator('tr', { has: page.locator('.badge', { hasText: fault }) })
        .getByRole('link')
        .click()
    await follow('ran twice')
    await page.getByText('This request ran at least 2 times').waitFor()
    expect({
      facts: await page.locator('dd').allInnerTexts(),
      runs: await page.locator('.timeline b').allInnerTexts(),
    }).toEqual({ facts: expect.arrayContaining(['A-3', 'shop|@eu', 'k']), runs: ['First request', 'Ran again'] })
    await page.goBack()
    await follow('reused key')
    await page.getByText('4 shown').waitFor()
    expect((await page.locator('td.labels').allInnerTexts()).sort()).toEqual([1, 2, 3, 4].map((n) => `order A-${n}`))
  })

  test('a refresh, Back and Esc keep the place', LONG, async () => {
    const { visit, pay, guard, keys } = await shop({ guard: { mode: 'observe' } })
    const payTwice = (key) => pay(key, { status: 201 }).then(() => pay(key))
    for (let index = 0; index < 60; index++) await payTwice(`k${index}`)
    await expect.poll(async () => (await keys.report()).keys.length).toBe(60)
    const page = await visit('view=report')
    await press(page, 'Show more')
    const place = async () => ({
      focus: await page.evaluate('document.activeElement.textContent'),
      top: Math.round(await page.evaluate('document.activeElement.getBoundingClientRect().top')),
    })
    await page.locator('tbody a').nth(40).focus()
    const before = await place()
    await payTwice('new')
    await guard.close()
    await nextRefresh(page)
    await page.getByRole('link', { name: 'new' }).waitFor()
    expect(await place()).toEqual(before)
    for (const goBack of [() => page.goBack(), () => page.keyboard.press('Escape')]) {
      await page.keyboard.press('Enter')
      await page.getByText('Stored response').waitFor()
      await goBack()
      await page.getByRole('link', { name: 'new' }).waitFor()
      expect(await place()).toEqual(before)
    }
  })
}
