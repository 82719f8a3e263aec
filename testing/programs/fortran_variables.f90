! Derived types with allocatable members, module variables, common blocks, and device addresses that
! are passed to a C library.
! library: called_from_fortran
! flags: -lcalled_from_fortran
include 'support/test.inc'

module scenarios
  use iso_c_binding
  use test
  implicit none
  real(8), allocatable :: field(:)
  integer :: table(4) = [1, 2, 3, 4]
  !$omp declare target enter(field, table)
  type grid
    integer :: n
    real(8), allocatable :: v(:, :), w(:)
  end type
  interface
    subroutine scale_on_device(address, count, factor) bind(c)
      import
      type(c_ptr), value :: address
      integer(c_int), value :: count
      real(c_double), value :: factor
    end subroutine
  end interface
contains
  ! The host's descriptors must survive the copy back.
  subroutine members()
    type(grid) :: g
    integer :: i, j
    g%n = 8
    allocate (g%v(0:7, 8), g%w(8), source=1d0)
    !$omp target teams distribute parallel do collapse(2) map(tofrom: g, g%v) map(to: g%w)
    do j = 1, 8
      do i = 0, 7
        g%v(i, j) = g%v(i, j) + g%n * i + j * g%w(j)
      end do
    end do
    call check(g%v(7, 8) == 65 .and. g%v(0, 1) == 2, 'members')
    deallocate (g%v, g%w)
  end subroutine

  ! flang makes a mapper for the type, which maps the members too.
  subroutine members_by_default()
    type(grid) :: g
    g%n = 3
    allocate (g%w(5), source=2d0)
    !$omp target
    g%w(5) = g%w(1) + g%n
    !$omp end target
    call check(g%w(5) == 5 .and. .not. allocated(g%v), 'members that no clause names')
  end subroutine

  subroutine member_reallocated()
    type(grid) :: g
    integer :: round
    do round = 1, 3
      allocate (g%w(10 * round), source=1d0)
      !$omp target enter data map(to: g%w)
      !$omp target map(g%w)
      g%w(size(g%w)) = round
      !$omp end target
      !$omp target exit data map(from: g%w)
      call check(g%w(10 * round) == round, 'a member that is reallocated')
      deallocate (g%w)
    end do
  end subroutine

  ! The descriptor of `field` is a variable of the image.
  subroutine module_variables()
    integer :: round, i
    do round = 1, 2
      allocate (field(16 * round), source=real(round, 8))
      table(2) = round
      !$omp target update to(table)
      !$omp target enter data map(always, to: field)
      !$omp target teams distribute parallel do
      do i = 1, size(field)
        field(i) = field(i) + i * table(1) + table(2)
      end do
      !$omp target update from(field)
      call check(field(16 * round) == 18 * round, 'module variables')
      !$omp target exit data map(release: field)
      deallocate (field)
    end do
  end subroutine

  subroutine common_block()
    integer :: count
    real(8) :: values(4), total
    common /state/ values, total, count
    values = 2; total = 0; count = 4
    !$omp target map(values, total, count)
    total = values(1) * count
    !$omp end target
    call check(total == 8, 'a common block')
    !$omp target enter data map(to: /state/)
    values = 0
    !$omp target map(values, total)
    total = values(4) + 1
    !$omp end target
    call check(total == 8, 'a common block that is on the device')
    !$omp target exit data map(from: /state/)
    call check(total == 3 .and. values(1) == 2, 'a common block that comes back')
  end subroutine

  subroutine scale_dummy(a)
    real(8), target, contiguous :: a(:)
    !$omp target data use_device_addr(a)
    call scale_on_device(c_loc(a), size(a), 5d0)
    !$omp end target data
  end subroutine

  subroutine device_addresses()
    real(8), allocatable, target :: a(:)
    real(8), target :: fixed(8)
    type(c_ptr) :: host
    allocate (a(32), source=1d0)
    fixed = 1
    host = c_loc(a)
    !$omp target data map(tofrom: a, fixed)
    !$omp target data use_device_addr(a, fixed)
    call check(.not. c_associated(host, c_loc(a)), 'the address is the device''s')
    call scale_on_device(c_loc(a), 32, 2d0)
    call scale_on_device(c_loc(fixed), 8, 3d0)
    !$omp end target data
    call check(c_associated(host, c_loc(a)) .and. a(1) == 1, 'the host''s array is untouched')
    call scale_dummy(a(17:))
    !$omp target data use_device_addr(a)
    !$omp target has_device_addr(a)
    a(1) = a(1) + size(a)
    !$omp end target
    !$omp end target data
    !$omp end target data
    call check(a(1) == 34 .and. all(a(2:16) == 2), 'has_device_addr')
    call check(all(a(17:) == 10) .and. all(fixed == 3), 'use_device_addr')
  end subroutine
end module

program fortran_variables
  use scenarios
  call members()
  call members_by_default()
  call member_reallocated()
  call module_variables()
  call common_block()
  call device_addresses()
  print '(a)', 'ok'
end program
