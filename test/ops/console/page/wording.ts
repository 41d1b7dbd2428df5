import { gzipSync } from 'node:zlib'
import { expect, test } from 'vitest'
import { HOUR, idle, nextRefresh, PHONE, press, shop, shownKeys, sign, TOKEN } from '../../../support/console.js'

/** What is cut off at the side, and the figures, ages and badges that take more than one line. */
function blemishes(page) {
  return page.evaluate(() => {
    const lines = (element) => {
      const range = document.createRange()
      range.selectNodeContents(element)
      return new Set([...range.getClientRects()].map(({ top }) => Math.round(top))).size
    }
    const all = (selector) => [...document.querySelectorAll(selector)].filter((element) => element.checkVisibility())
    const isCut = (element) =>
      element.getBoundingClientRect().right > innerWidth || element.scrollWidth > element.clientWidth + 1
    return [
      ...all('.figure, td.age, .badge:not(.step), .chart span').filter((element) => lines(element) > 1),
      ...all('html, .bar, .card, td, button, dialog .body').filter(isCut),
    ].map((element) => `${element.tagName} ${element.textContent.slice(0, 40)}`)
  })
}

async function isInSight(page, name) {
  const { y, height } = await page.getByRole('button', { name }).boundingBox()
  return y >= 0 && y + height <= page.viewportSize().height
}

export function wording() {
  test('a bad body or a blank reason is explained by the dialog’s own fields', async () => {
    const { visit, strand, pay } = await shop()
    await strand(1)
    const page = await visit('tenant=shop&key=k1')
    await press(page, 'It was executed')
    async function problemWith(reason, body) {
      await sign(page, reason)
      await page.getByLabel('Response body').fill(body)
      await press(page, 'Settle as executed')
      return page.getByRole('dialog').getByRole('alert').innerText()
    }
    expect(await problemWith(' ', '{}')).toBe('Write a reason: what you checked, and where.')
    expect(await problemWith('Seen', '{"id":1,}')).toMatch(/^The body is not valid JSON.* choose another format\.$/)
    await page.getByLabel('Response body').fill('[paid] 100')
    await page.getByLabel('Format').selectOption('Text')
    await press(page, 'Settle as executed')
    await page.getByText('Settled as executed by Ana').waitFor()
    const { text, headers } = await pay('k1')
    expect({ text, type: headers.get('content-type') }).toEqual({
      text: '[paid] 100',
      type: 'text/plain; charset=utf-8',
    })
  })

  test('nobody is told to ask by id about a key that ran in observe mode', async () => {
    const { visit, strand, info } = await shop({ guard: { mode: 'observe' } })
    await strand(1)
    await expect.poll(async () => (await info('k1'))?.state).toBe('unknown')
    const page = await visit('tenant=shop&key=k1')
    expect(await page.locator('.prose').innerText()).toContain('by its labels and its times')
    await page.keyboard.press('Escape')
    await page.getByLabel('Select all shown').check()
    await press(page, 'Not executed…')
    await sign(page, 'No trace')
    await press(page, 'Preview')
    await page.getByText('1 key ran in observe mode').waitFor()
  })

  test('a changed token asks for the new one, and then shows the same key and the same dialog', async () => {
    const { visit, strand, stop, start, clock, info } = await shop()
    await strand(1)
    const page = await visit('tenant=shop&key=k1')
    await press(page, 'It was not executed')
    await sign(page, 'No trace')
    await stop()
    await start({ token: `new-${TOKEN}` })
    await press(page, 'Free the key')
    await page.getByText('Your token is no longer accepted').waitFor()
    expect(await page.getByRole('button').allInnerTexts()).toEqual(['Open the console'])
    await page.getByLabel('Admin token').fill('“pasted”')
    await page.keyboard.press('Enter')
    await page.getByText('That token was not accepted').waitFor()
    await page.getByLabel('Admin token').fill(` new-${TOKEN} `)
    await page.keyboard.press('Enter')
    await page.getByRole('dialog').waitFor()
    expect(await page.getByLabel('Reason').inputValue()).toBe('No trace')

    // This time, the operator pastes the link that the server has printed.
    await stop()
    await start({ token: undefined, operators: [{ name: 'Bo', token: `bo-${TOKEN}` }] })
    await nextRefresh(page)
    await page.getByText('What you have typed is kept').waitFor()
    clock.now += HOUR
    await page.goto(`${page.url().split('#')[0]}#token=bo-${TOKEN}`)
    await page.getByText('Signed as Bo').waitFor()
    await press(page, 'Free the key')
    await page.getByText('Settled as not executed by Bo').waitFor()
    expect((await info('k1')).history.at(-1).reason).toBe('No trace')
  })

  test('an error’s status is stored only if that is meant', async () => {
    const { visit, strand, pay } = await shop()
    await strand(1)
    const page = await visit('tenant=shop&key=k1')
    await press(page, 'It was executed')
    await sign(page, 'Seen')
    await page.getByLabel('Response body').fill('{}')
    for (const status of ['429', '500']) {
      await page.getByLabel('Status', { exact: true }).fill(status)
      await press(page, 'Settle as executed')
      await page.getByText(`Status ${status} is an error`).waitFor()
      await page.getByLabel('may pay again under a new key').check()
    }
    await press(page, 'Settle as executed')
    await page.getByText('Settled as executed by Ana').waitFor()
    expect(await pay('k1')).toMatchObject({ status: 500, replayed: true })
  })

  test('on a phone the labels come first and a notice covers no button, and signing out drops it', async () => {
    const { visit, strand } = await shop()
    await strand(1)
    const page = await visit('tenant=shop&key=k1', { viewport: PHONE })
    const cards = await page
      .locator('main h2')
      .evaluateAll((all) =>
        all
          .toSorted((a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top)
          .map((h2) => h2.textContent),
      )
    expect(cards.slice(0, 2)).toEqual(['Settle this key', 'Labels'])
    await press(page, 'It was executed')
    await sign(page, 'Seen')
    await page.getByLabel('Status', { exact: true }).fill('204')
    await press(page, 'Settle as executed')
    await page.getByText('Settled as executed by Ana').waitFor()
    const covered = await page.locator('main button, .bar button').evaluateAll((all) =>
      all.filter((button) => {
        button.scrollIntoView({ block: 'nearest' })
        const { x, y, width, height } = button.getBoundingClientRect()
        return document.elementFromPoint(x + width / 2, y + height / 2) !== button
      }),
    )
    expect({ covered, notices: await page.locator('.notice').count() }).toEqual({ covered: [], notices: 1 })
    await press(page, 'Sign out')
    expect(await page.locator('.notice').count()).toBe(0)
  })

  test('a compressed or Latin-1 response is shown as text', async () => {
    const { visit, pay, provider } = await shop()
    const answers = {
      zipped: new Response(gzipSync('Peña'), { headers: { 'content-encoding': 'gzip' } }),
      latin: new Response(Buffer.from('Peña', 'latin1'), {
        headers: { 'content-type': 'text/xml; charset=iso-8859-1' },
      }),
    }
    for (const [key, answer] of Object.entries(answers)) {
      provider.answer = () => answer
      await pay(key)
      expect(await (await visit(`tenant=shop&key=${key}`)).locator('pre').innerText()).toMatch(/\n\nPeña$/)
    }
  })

  test('a typed address is understood, or says what is wrong with it', async () => {
    const { visit, strand } = await shop()
    await strand(1)
    const page = await visit()
    const found = {}
    for (const place of ['state=Unknown', 'state=constructor', 'key=k1', 'since=yesterday']) {
      await page.goto(`${page.url().split('#')[0]}#${place}`)
      await page.reload()
      await idle(page)
      expect(await shownKeys(page)).toEqual(['k1'])
      found[place] = [await page.locator('h1').innerText(), ...(await page.getByRole('alert').allInnerTexts())]
    }
    const title = 'To settle, oldest first'
    expect(found).toEqual({
      'state=Unknown': [title],
      'state=constructor': [title, 'There is no state “constructor”, so these are the unknown keys.'],
      'key=k1': ['Search results'],
      'since=yesterday': [title, '“yesterday” in the address is not a time, so it is ignored.'],
    })
  })

  test('nothing is cut or wrapped at any width, and a phone has its buttons in sight', async () => {
    const { visit, pay, clock } = await shop()
    const key = crypto.randomUUID()
    await pay(key, { status: 503, order: 'x'.repeat(200), tenant: 'shop', path: `/${'long-path/'.repeat(11)}` })
    clock.now += 274 * HOUR - 23.9 * HOUR
    await pay('younger', { status: 503 })
    clock.now += 23.9 * HOUR
    const page = await visit()
    await nextRefresh(page)
    expect(await page.locator('td.age').allInnerTexts()).toEqual(['11 d 10 h', '23 h 54 min'])
    for (const width of [1280, 1024, 940, 768, 320, PHONE.width]) {
      await page.setViewportSize({ ...PHONE, width })
      expect({ width, blemishes: await blemishes(page) }).toEqual({ width, blemishes: [] })
    }
    await page.getByRole('link', { name: key }).click()
    await page.getByText('Settle this key').waitFor()
    const onPage = await isInSight(page, 'It was not executed')
    await press(page, 'It was executed')
    expect({ onPage, inDialog: await isInSight(page, 'Settle as executed'), blemishes: await blemishes(page) }).toEqual(
      {
        onPage: true,
        inDialog: true,
        blemishes: [],
      },
    )
  })
}
