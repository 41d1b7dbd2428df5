import { afterAll, beforeAll, expect, onTestFinished } from 'vitest'
// The page is compiled, so its server comes from the build.
import { startAdmin } from '../../dist/ops/console/index.js'
import { openMemory } from '../../src/index.js'
import { launchBrowser } from './browser.js'
import { guarded } from './guarded.js'
import { silent } from './http.js'

export const TOKEN = 'a-token-for-these-tests'
export const PHONE = { width: 360, height: 640 }
export const HOUR = 3_600_000

let browser

export function shareBrowser() {
  beforeAll(async () => {
    browser = await launchBrowser()
  })
  afterAll(() => browser.close())
}

/** The test fails if the page throws, opens an alert, or asks another origin for anything. */
export async function open(url, { viewport, isClockStopped = false } = {}) {
  const page = await browser.newPage({ viewport: viewport ?? { width: 1280, height: 720 }, locale: 'en-US' })
  const [problems, origins] = [[], new Set()]
  page.setDefaultTimeout(20_000)
  page.on('pageerror', (error) => problems.push(error.message))
  page.on('dialog', (dialog) => problems.push(dialog.message()) && dialog.dismiss())
  page.on('request', (request) => origins.add(new URL(request.url()).origin))
  onTestFinished(async () => {
    await page.close()
    expect({ problems, origins: [...origins] }).toEqual({ problems: [], origins: [new URL(url).origin] })
  })
  if (isClockStopped) {
    await page.clock.install({ time: Date.now() - HOUR })
    await page.clock.pauseAt(Date.now())
  }
  await page.goto(url)
  return page
}

export async function sign(page, reason) {
  await page.getByLabel('Reason').fill(reason)
  await page.getByLabel('Your name').fill('Ana')
}

export const idle = (page) => page.locator('main[aria-busy=false]').waitFor()
export const press = (page, name) => page.getByRole('button', { name }).click()
export const shownKeys = (page) => page.locator('main tbody a').allTextContents()
export const figure = (page, state) => page.getByRole('link', { name: `Show the ${state} keys` }).innerText()

/** Lets the page's stopped clock reach its next refresh, and waits for that. */
export async function nextRefresh(page) {
  await idle(page)
  await page.clock.fastForward(5000)
  await idle(page)
}

export async function search(page, text) {
  await page.getByRole('searchbox').fill(text)
  await page.keyboard.press('Enter')
}

/** Keeps the page's requests that match from the server, until `release`. */
export async function holdRequests(page, pattern) {
  let arrive
  let release
  const arrived = new Promise((resolve) => (arrive = resolve))
  const released = new Promise((resolve) => (release = resolve))
  await page.route(pattern, async (route) => {
    arrive()
    await released
    await route.continue()
  })
  return { arrived, release }
}

/** A service and its console, on one store whose clock the test moves. `provider.answer` is the handler. */
export async function shop({ wrap = (store) => store, guard = {}, route = {}, admin: adminOptions = {} } = {}) {
  const clock = { now: Date.now() }
  const store = openMemory({ now: () => clock.now })
  const provider = { answer: () => new Response('', { status: 503 }) }
  const labels = (_request, json) => ({ order: json.order })
  const service = guarded({ store, ...guard }, () => provider.answer(), { labels, ...route })
  const options = { store: wrap(store), token: TOKEN, logger: silent, ...adminOptions }
  let admin = await startAdmin({ ...options, port: 0 })
  const { url } = admin
  const port = Number(new URL(url).port)
  onTestFinished(() => admin?.close())

  /** Each key is a millisecond younger than the last, so that lists have one order. */
  function pay(key, { order = key ?? 'none', status, tenant = 'shop', path } = {}) {
    clock.now++
    if (status) provider.answer = () => Response.json({ order }, { status })
    return service.send(key, JSON.stringify({ order }), { tenant }, path)
  }
  return {
    ...service,
    clock,
    provider,
    port,
    pay,
    async strand(count, prefix = 'k', details = {}) {
      for (let index = 1; index <= count; index++) await pay(`${prefix}${index}`, { status: 503, ...details })
    },
    settle: (key, verdict, by = 'Luis') =>
      service.keys.resolve({ tenant: 'shop', key }, verdict, { by, reason: 'The bank says so', force: true }),
    async stop() {
      await admin.close()
      admin = undefined
    },
    async start(changes = {}) {
      admin = await startAdmin({ ...options, port, ...changes })
    },
    async visit(place = '', { token = TOKEN, viewport } = {}) {
      const page = await open(`${url}/#token=${token}&${place}`, { viewport, isClockStopped: true })
      await idle(page)
      return page
    },
  }
}

export const EXECUTED = { outcome: 'executed', response: { status: 201, body: { id: 'settled' } } }
export const NOT_EXECUTED = { outcome: 'not-executed' }

/** Frees a key by a verdict while its attempt is still at work. The attempt then pays. */
export async function contradict({ provider, pay, clock, settle, info }, key) {
  let finish
  provider.answer = () => new Promise((resolve) => (finish = resolve))
  const first = pay(key)
  await expect.poll(() => finish).toBeDefined()
  clock.now += HOUR
  await settle(key, NOT_EXECUTED)
  await pay(key, { status: 201 })
  finish(Response.json({ id: 'late' }, { status: 201 }))
  await first
  await expect.poll(async () => (await info(key)).history.at(-1).type).toBe('contradiction')
}
